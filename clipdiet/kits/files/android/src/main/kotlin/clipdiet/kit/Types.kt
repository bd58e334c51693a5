package clipdiet.kit

import java.io.File
import java.nio.ByteBuffer

/**
 * Where [Clipdiet.open] finds the model and keeps its index. On Android, `context.clipdietKit()`.
 *
 * [model] is a folder with a bundle, a `classifier.onnx`, or both. [threads] of 0 means all cores.
 */
data class Kit(val model: File, val index: File, val accelerator: Accelerator? = null, val threads: Int = 0)

/** An execution provider of onnxruntime. [library] is its own, if it is a plugin. */
data class Accelerator(
    val provider: String,
    val options: Map<String, String> = emptyMap(),
    val library: File? = null,
    /** The device of `export --device`, whose compiled files the provider is to load. */
    val compiledFor: String? = null,
) {
    companion object {
        /** Qualcomm's NPU. [libraries] is the folder that holds the QNN packages' libraries. */
        fun hexagon(libraries: File, compiledFor: String? = "hexagon") = Accelerator(
            "QNNExecutionProvider",
            mapOf("backend_path" to File(libraries, "libQnnHtp.so").path, "offload_graph_io_quantization" to "0"),
            File(libraries, "libonnxruntime_providers_qnn.so"),
            compiledFor,
        )
    }
}

/**
 * Upright sRGB pixels of any size, with a byte a channel, from the buffer's position on.
 *
 * [stride] is the bytes from one row to the next, or 0 if rows have no padding. A direct buffer is
 * not copied.
 */
class Picture(pixels: ByteBuffer, width: Int, height: Int, format: Format = Format.RGB, stride: Int = 0) {
    /** A picture with alpha is put over white. A `Bitmap`'s pixels are premultiplied. */
    enum class Format { RGB, BGR, GREY, RGBA, RGBA_PREMULTIPLIED }

    constructor(pixels: ByteArray, width: Int, height: Int, format: Format = Format.RGB, stride: Int = 0) :
        this(ByteBuffer.wrap(pixels), width, height, format, stride)

    internal val buffer: ByteBuffer =
        if (pixels.isDirect) pixels.slice() else ByteBuffer.allocateDirect(pixels.remaining()).put(pixels.duplicate())
    internal val shape = intArrayOf(width, height, format.ordinal, stride)
}

/** [score] is the cosine. [relevance] runs from 0 to 1, on one scale for all queries. */
data class Hit(val id: Long, val score: Float, val relevance: Float)

/** Whether the photos hold what was asked for. The nearest are hits in any case. */
enum class Match { NONE, UNSURE, MATCH }

data class Found(val hits: List<Hit>, val verdict: Match)

data class Box(val x: Int, val y: Int, val width: Int, val height: Int)

/**
 * [label] is null for "none of these". A frame passes while [defect] is at most [limit]. [box] is
 * where it differs most, and [tile] the tile that decided.
 */
data class Verdict(val label: String?, val score: Float, val defect: Float, val limit: Float, val box: Box, val tile: Box)

/** The message names the cause. */
class ClipdietException(val status: Status, message: String) : RuntimeException(message) {
    /** As `cd_status` of clipdiet.h. After [MODEL], delete the index and add the photos again. */
    enum class Status { OK, INVALID, IO, DAMAGED, VERSION, MODEL, EXISTS, MEMORY, LENGTH, RUNTIME, MISMATCH }

    internal constructor(status: Int, message: ByteArray) : this(Status.entries[status], message.decodeToString())
}
