package clipdiet.kit

import java.nio.ByteBuffer

/** The C library's calls. jni.c describes their arguments. */
internal object Native {
    init {
        System.loadLibrary("clipdiet_jni")
    }

    external fun openModel(path: ByteArray, isBundle: Boolean, threads: Int, words: ByteArray, fallback: Array<ByteArray?>): Long
    external fun openPhotos(bundle: Long, path: ByteArray): Long
    external fun close(bundle: Long, photos: Long, classifier: Long)
    external fun check(bundle: Long, classifier: Long)
    external fun add(photos: Long, id: Long, pixels: ByteBuffer, shape: IntArray)
    external fun remove(photos: Long, ids: LongArray)
    external fun list(photos: Long): LongArray
    external fun compact(photos: Long)
    external fun search(photos: Long, text: ByteArray?, pixels: ByteBuffer?, shape: IntArray?, allowed: LongArray?, k: Int): ByteArray
    external fun classify(classifier: Long, pixels: ByteBuffer, shape: IntArray, numbers: DoubleArray): ByteArray?
}
