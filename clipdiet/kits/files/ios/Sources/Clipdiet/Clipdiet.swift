@_exported import CClipdiet
import CoreGraphics
import CoreML
import Foundation
import ImageIO

/// After `CD_MODEL`, delete the index and add the photos again.
public struct ClipdietError: LocalizedError, @unchecked Sendable {
    public let status: cd_status
    public let message: String
    public var errorDescription: String? { message }
}

/// `label` is nil for "none of these". A frame passes while `defect` is at most `limit`.
public struct Verdict {
    public let label: String?
    public let score: Float, defect: Float, limit: Float
    /// Where the frame differs most, and the tile that decided, from its top left.
    public let box: CGRect, tile: CGRect
}

/// Searches photos and classifies frames, offline. Threads may share it.
///
/// Every call blocks, so keep it off the main thread.
public final class Clipdiet: @unchecked Sendable {
    private var bundle: OpaquePointer?
    private var photos: OpaquePointer?
    private var classifier: OpaquePointer?

    /// Load the package's model, and open the index or create it.
    public init(
        index: URL = .applicationSupportDirectory.appending(path: "clipdiet/index"),
        computeUnits: MLComputeUnits = .cpuAndNeuralEngine
    ) throws {
        let files = FileManager.default
        guard let model = Bundle.module.url(forResource: "Model", withExtension: nil) else {
            throw ClipdietError(status: CD_IO, message: "the package's resources have no Model")
        }
        let file = model.appending(path: "classifier.mlpackage")
        let configuration = MLModelConfiguration()
        configuration.computeUnits = computeUnits
        defer { withExtendedLifetime(configuration) {} }
        if files.fileExists(atPath: file.path) {
            try succeed(cd_classifier_open(file.path, coreML(configuration), &classifier))
        }
        if files.fileExists(atPath: model.appending(path: "manifest.json").path) {
            try files.createDirectory(at: index.deletingLastPathComponent(), withIntermediateDirectories: true)
            try succeed(cd_bundle_open(model.path, coreML(configuration), &bundle))
            try succeed(cd_photos_open(bundle, index.path, &photos))
            // What the photos show should stay on the device, and can be made again.
            var folder = index, values = URLResourceValues()
            values.isExcludedFromBackup = true
            try folder.setResourceValues(values)
        }
    }

    deinit {
        cd_photos_close(photos)
        cd_bundle_close(bundle)
        cd_classifier_close(classifier)
    }

    /// Add an upright photo, or replace the one that has this id.
    public func add(_ photo: CGImage, id: Int64) throws {
        try withPixels(photo) { try succeed(cd_photos_add(searchable(), id, $0)) }
    }

    /// The best `k` photos for a sentence, among the `allowed` ids if those are given.
    public func search(_ text: String, k: Int = 10, allowed: [Int64]? = nil) throws -> (hits: [cd_hit], verdict: cd_match) {
        try text.replacingOccurrences(of: "\0", with: "").precomposedStringWithCanonicalMapping.withCString {
            try find($0, cd_picture(), k, allowed)
        }
    }

    /// The `k` photos that are most like `example`.
    public func search(like example: CGImage, k: Int = 10, allowed: [Int64]? = nil) throws -> (hits: [cd_hit], verdict: cd_match) {
        try withPixels(example) { try find(nil, $0, k, allowed) }
    }

    /// Ids that are not there are passed over.
    public func remove(_ ids: [Int64]) throws { try succeed(cd_photos_remove(searchable(), ids, ids.count)) }

    /// The ids of all photos, rising.
    public func ids() throws -> [Int64] {
        var ids: UnsafeMutablePointer<Int64>?
        var count = 0
        try succeed(cd_photos_list(searchable(), &ids, &count))
        defer { free(ids) }
        return Array(UnsafeBufferPointer(start: ids, count: count))
    }

    /// Rewrite the files that still hold the codes of removed photos.
    public func compact() throws { try succeed(cd_photos_compact(searchable())) }

    /// Judge a frame, with the region and the tiles that the classifier was made with.
    public func classify(_ frame: CGImage) throws -> Verdict {
        guard classifier != nil else { throw ClipdietError(status: CD_INVALID, message: "the kit has no classifier") }
        var found = cd_verdict()
        try withPixels(frame) { try succeed(cd_classify(classifier, $0, &found)) }
        let boxes = [found.box, found.tile].map {
            CGRect(x: Int($0.x), y: Int($0.y), width: Int($0.width), height: Int($0.height))
        }
        return Verdict(
            label: found.label.map { String(cString: $0) }, score: found.score, defect: found.defect,
            limit: cd_classifier_limit(classifier), box: boxes[0], tile: boxes[1])
    }

    /// Throw unless this device gives the model's golden vectors.
    public func check() throws {
        if bundle != nil { try succeed(cd_bundle_check(bundle, nil)) }
        if classifier != nil { try succeed(cd_classifier_check(classifier)) }
    }

    /// Decode a photo upright, with at most `longest` pixels a side, which is far quicker.
    public static func picture(at url: URL, longest: Int = 896) throws -> CGImage {
        let options: [CFString: Any] = [
            kCGImageSourceCreateThumbnailFromImageAlways: true, kCGImageSourceCreateThumbnailWithTransform: true,
            kCGImageSourceThumbnailMaxPixelSize: longest,
        ]
        guard let source = CGImageSourceCreateWithURL(url as CFURL, nil),
            let image = CGImageSourceCreateThumbnailAtIndex(source, 0, options as CFDictionary)
        else { throw ClipdietError(status: CD_INVALID, message: "\(url.path): not a picture that can be read") }
        return image
    }

    private func searchable() throws -> OpaquePointer {
        if let photos { return photos }
        throw ClipdietError(status: CD_INVALID, message: "the kit has a classifier, and no bundle to search with")
    }

    private func find(
        _ text: UnsafePointer<CChar>?, _ picture: cd_picture, _ k: Int, _ allowed: [Int64]?
    ) throws -> (hits: [cd_hit], verdict: cd_match) {
        var hits = [cd_hit](repeating: cd_hit(), count: max(0, min(k, Int(CD_MOST_HITS))))
        var found = cd_found()
        // One more id than is counted, since an empty array may have no address, which means all.
        try ((allowed ?? []) + [-1]).withUnsafeBufferPointer { ids in
            let query = cd_query(
                text: text, picture: picture, allowed: allowed == nil ? nil : ids.baseAddress, allowed_count: ids.count - 1)
            try succeed(cd_photos_search(searchable(), query, &hits, k, &found))
        }
        return (Array(hits.prefix(found.count)), found.verdict)
    }
}

private func succeed(_ status: cd_status) throws {
    if status != CD_OK { throw ClipdietError(status: status, message: String(cString: cd_error())) }
}

/// Draw the image in sRGB, and lend its pixels to `use`.
private func withPixels<T>(_ image: CGImage, _ use: (cd_picture) throws -> T) throws -> T {
    guard let space = CGColorSpace(name: CGColorSpace.sRGB),
        let context = CGContext(
            data: nil, width: image.width, height: image.height, bitsPerComponent: 8, bytesPerRow: 0, space: space,
            bitmapInfo: CGImageAlphaInfo.premultipliedLast.rawValue),
        let data = context.data
    else { throw ClipdietError(status: CD_MEMORY, message: "the picture is too large to draw") }
    context.draw(image, in: CGRect(x: 0, y: 0, width: image.width, height: image.height))
    let picture = cd_picture(
        pixels: data.assumingMemoryBound(to: UInt8.self), width: Int32(clamping: image.width),
        height: Int32(clamping: image.height), format: CD_RGBA_PREMULTIPLIED, stride: context.bytesPerRow)
    return try withExtendedLifetime(context) { try use(picture) }
}
