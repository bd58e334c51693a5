package clipdiet.kit

import clipdiet.kit.ClipdietException.Status
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.text.Normalizer
import java.util.concurrent.locks.ReentrantReadWriteLock
import kotlin.concurrent.read
import kotlin.concurrent.write

/**
 * Searches photos and classifies frames, offline. Threads may share it.
 *
 * Every call blocks, so keep it off the main thread. One that fails throws [ClipdietException].
 */
class Clipdiet private constructor() : AutoCloseable {
    private val lock = ReentrantReadWriteLock()
    private var closed = false
    private var bundle = 0L
    private var photos = 0L
    private var classifier = 0L

    /** Null unless an accelerator was asked for, and some or all of the work runs on the CPU. */
    var fallback: String? = null
        private set

    /** Add a photo, or replace the one that has this id. It is on disk when the call returns. */
    fun add(id: Long, photo: Picture) = withPhotos { Native.add(it, id, photo.buffer, photo.shape) }

    /** The best [k] photos for a sentence, among the [allowed] ids if those are given. */
    fun search(text: String, k: Int = 10, allowed: LongArray? = null): Found {
        val composed = Normalizer.normalize(text.replace("\u0000", ""), Normalizer.Form.NFC)
        return found(withPhotos { Native.search(it, composed.encodeToByteArray(), null, null, allowed, k) })
    }

    /** The [k] photos that are most like [example]. */
    fun search(example: Picture, k: Int = 10, allowed: LongArray? = null): Found =
        found(withPhotos { Native.search(it, null, example.buffer, example.shape, allowed, k) })

    /** Ids that are not there are passed over. */
    fun remove(vararg ids: Long) = withPhotos { Native.remove(it, ids) }

    /** The ids of all photos, rising. */
    fun ids(): LongArray = withPhotos(Native::list)

    /** Rewrite the files that still hold the codes of removed photos. */
    fun compact() = withPhotos(Native::compact)

    /** Judge a frame, with the region and the tiles that the classifier was made with. */
    fun classify(frame: Picture): Verdict = whileOpen {
        if (classifier == 0L) throw ClipdietException(Status.INVALID, "the kit has no $CLASSIFIER")
        val numbers = DoubleArray(11)
        val label = Native.classify(classifier, frame.buffer, frame.shape, numbers)
        val (score, defect, limit) = numbers.map(Double::toFloat)
        val (box, tile) = numbers.drop(3).map(Double::toInt).chunked(4) { (x, y, w, h) -> Box(x, y, w, h) }
        Verdict(label?.decodeToString(), score, defect, limit, box, tile)
    }

    /** Throw unless this phone and its accelerator give the model's golden vectors. */
    fun check() = whileOpen { Native.check(bundle, classifier) }

    /** It waits for the calls that are under way. */
    override fun close() = lock.write {
        if (!closed) Native.close(bundle, photos, classifier)
        closed = true
    }

    private fun <T> whileOpen(call: () -> T): T = lock.read {
        if (closed) throw ClipdietException(Status.INVALID, "it has been closed")
        call()
    }

    private fun <T> withPhotos(call: (Long) -> T): T = whileOpen {
        if (photos == 0L) throw ClipdietException(Status.INVALID, "the kit has a classifier, and no bundle to search with")
        call(photos)
    }

    private fun found(answer: ByteArray): Found {
        val fields = ByteBuffer.wrap(answer).order(ByteOrder.nativeOrder())
        val verdict = Match.entries[fields.getLong().toInt()]
        return Found(List(fields.remaining() / 16) { Hit(fields.getLong(), fields.getFloat(), fields.getFloat()) }, verdict)
    }

    /** Try the compiled files, then to compile for another generation of the NPU, and then the CPU. */
    private fun load(path: File, kit: Kit): Long {
        var failure: String? = null
        for (accelerator in listOfNotNull(kit.accelerator, kit.accelerator?.copy(compiledFor = null)).distinct()) {
            try {
                return load(path, kit.threads, accelerator)
            } catch (error: ClipdietException) {
                if (error.status != Status.RUNTIME) throw error
                failure = error.message
            }
        }
        failure?.let { fallback = "all, since the accelerator failed ($it)" }
        return load(path, kit.threads, null)
    }

    private fun load(path: File, threads: Int, accelerator: Accelerator?): Long {
        val words = accelerator?.run {
            listOf(provider, library?.path.orEmpty(), compiledFor.orEmpty()) + options.flatMap { listOf(it.key, it.value) }
        }
        val joined = words.orEmpty().joinToString("") { it + "\u0000" }.encodeToByteArray()
        val reason = arrayOfNulls<ByteArray>(1)
        val handle = Native.openModel(path.path.encodeToByteArray(), path.isDirectory, threads, joined, reason)
        reason[0]?.let { fallback = it.decodeToString() }
        return handle
    }

    companion object {
        private const val CLASSIFIER = "classifier.onnx"

        /** Load the kit's model, and open its index or create it. */
        @JvmStatic
        fun open(kit: Kit): Clipdiet = Clipdiet().apply {
            try {
                val file = File(kit.model, CLASSIFIER)
                if (file.isFile) classifier = load(file, kit)
                if (File(kit.model, "manifest.json").isFile) {
                    bundle = load(kit.model, kit)
                    kit.index.parentFile?.mkdirs()
                    photos = Native.openPhotos(bundle, kit.index.path.encodeToByteArray())
                }
                if (classifier == 0L && bundle == 0L) {
                    throw ClipdietException(Status.IO, "${kit.model}: has no manifest.json and no $CLASSIFIER")
                }
            } catch (error: ClipdietException) {
                close()
                throw error
            }
        }
    }
}
