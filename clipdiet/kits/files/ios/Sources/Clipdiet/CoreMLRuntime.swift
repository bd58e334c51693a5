// Core ML as a runtime of the C library.
import CClipdiet
import CoreML
import CoreVideo
import Foundation

/// `configuration` has to outlast the call that opens a model.
func coreML(_ configuration: MLModelConfiguration) -> cd_runtime {
    var runtime = cd_runtime()
    runtime.format = UnsafeRawPointer(("mlpackage" as StaticString).utf8Start).assumingMemoryBound(to: CChar.self)
    runtime.real_outputs = true
    runtime.context = Unmanaged.passUnretained(configuration).toOpaque()
    runtime.load = { context, path, fingerprint, network in
        reporting {
            let model = try MLModel(
                contentsOf: compiled(String(cString: path!), String(cString: fingerprint!)),
                configuration: Unmanaged<MLModelConfiguration>.fromOpaque(context!).takeUnretainedValue())
            network!.pointee = Unmanaged.passRetained(model).toOpaque()
        }
    }
    runtime.run = { network, inputs, inputCount, outputs, outputCount in
        reporting {
            try predict(
                Unmanaged<MLModel>.fromOpaque(network!).takeUnretainedValue(),
                UnsafeBufferPointer(start: inputs, count: inputCount),
                UnsafeBufferPointer(start: outputs, count: outputCount))
        }
    }
    runtime.unload = { Unmanaged<MLModel>.fromOpaque($0!).release() }
    return runtime
}

private func reporting(_ work: () throws -> Void) -> cd_status {
    do {
        try autoreleasepool(invoking: work)
        return CD_OK
    } catch {
        return cd_runtime_failed(error.localizedDescription)
    }
}

/// Core ML keeps its work for the Neural Engine by the compiled model's path, so that path stays.
private func compiled(_ package: String, _ fingerprint: String) throws -> URL {
    let files = FileManager.default
    let kept = URL.cachesDirectory.appending(path: "clipdiet/\(fingerprint).mlmodelc")
    if !files.fileExists(atPath: kept.path) {
        try files.createDirectory(at: kept.deletingLastPathComponent(), withIntermediateDirectories: true)
        try files.moveItem(at: MLModel.compileModel(at: URL(filePath: package)), to: kept)
    }
    return kept
}

private func predict(
    _ model: MLModel, _ inputs: UnsafeBufferPointer<cd_tensor>, _ outputs: UnsafeBufferPointer<cd_tensor>
) throws {
    var features: [String: MLFeatureValue] = [:]
    for tensor in inputs {
        let name = String(cString: tensor.name)
        features[name] = try name == "pixels" ? image(tensor) : numbers(tensor)
    }
    let results = try model.prediction(from: MLDictionaryFeatureProvider(dictionary: features))
    for tensor in outputs {
        let name = String(cString: tensor.name)
        guard let array = results.featureValue(for: name)?.multiArrayValue, 4 * array.count == tensor.bytes else {
            throw ClipdietError(status: CD_RUNTIME, message: "the model has no output \(name) of that size")
        }
        let values = tensor.data.assumingMemoryBound(to: Float.self)
        for i in 0..<array.count { values[i] = array[i].floatValue }
    }
}

/// The pixels come at the model's size, so Core ML neither resizes nor crops them.
private func image(_ tensor: cd_tensor) throws -> MLFeatureValue {
    let size = Int(tensor.shape[1])
    var created: CVPixelBuffer?
    let shared = [kCVPixelBufferIOSurfacePropertiesKey: [:] as CFDictionary] as CFDictionary
    CVPixelBufferCreate(nil, size, size, kCVPixelFormatType_32BGRA, shared, &created)
    guard let buffer = created else { throw ClipdietError(status: CD_MEMORY, message: "out of memory") }
    CVPixelBufferLockBaseAddress(buffer, [])
    defer { CVPixelBufferUnlockBaseAddress(buffer, []) }
    var rgb = tensor.data.assumingMemoryBound(to: UInt8.self)
    for y in 0..<size {
        let row = CVPixelBufferGetBaseAddress(buffer)! + y * CVPixelBufferGetBytesPerRow(buffer)
        var bgra = row.assumingMemoryBound(to: UInt8.self)
        for _ in 0..<size {
            (bgra[0], bgra[1], bgra[2], bgra[3]) = (rgb[2], rgb[1], rgb[0], 255)
            rgb += 3
            bgra += 4
        }
    }
    return MLFeatureValue(pixelBuffer: buffer)
}

/// The tokens and the mask are the same integers, as float16.
private func numbers(_ tensor: cd_tensor) throws -> MLFeatureValue {
    let shape = UnsafeBufferPointer(start: tensor.shape, count: tensor.rank).map { NSNumber(value: $0) }
    let array = try MLMultiArray(shape: shape, dataType: .float16)
    let bytes = tensor.data.assumingMemoryBound(to: UInt8.self)
    for i in 0..<tensor.bytes {
        array[i] = NSNumber(value: tensor.type == CD_INT8 ? Int(Int8(bitPattern: bytes[i])) : Int(bytes[i]))
    }
    return MLFeatureValue(multiArray: array)
}
