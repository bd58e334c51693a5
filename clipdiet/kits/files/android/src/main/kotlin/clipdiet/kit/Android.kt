// All that needs Android's own classes. The other files run on any JVM.
package clipdiet.kit

import android.content.Context
import android.content.res.AssetManager
import android.graphics.Bitmap
import android.graphics.Canvas
import android.graphics.ColorSpace
import android.graphics.ImageDecoder
import android.graphics.Rect
import android.net.Uri
import android.system.Os
import java.io.File
import java.nio.ByteBuffer
import java.nio.file.Files

private const val ASSETS = "clipdiet"
private val COMPILED_FOR: String? = @COMPILED_FOR@

/** The kit that this module's assets hold. The first call after an install copies them out. */
@Synchronized
fun Context.clipdietKit(): Kit {
    val home = File(noBackupFilesDir, "clipdiet")
    val model = File(home, "model-" + packageManager.getPackageInfo(packageName, 0).lastUpdateTime)
    if (!model.isDirectory) {
        home.mkdirs()
        val partial = Files.createTempDirectory(home.toPath(), "model-").toFile()
        copy(assets, ASSETS, partial)
        partial.renameTo(model)
        home.listFiles { file -> file.name.startsWith("model-") && file != model }?.forEach { it.deleteRecursively() }
    }
    val libraries = File(applicationInfo.nativeLibraryDir)
    val accelerator = COMPILED_FOR?.let { device ->
        Os.setenv("ADSP_LIBRARY_PATH", libraries.path, true) // Where the NPU looks for its own half of QNN.
        Accelerator.hexagon(libraries, device)
    }
    return Kit(model, File(home, "index"), accelerator)
}

private fun copy(assets: AssetManager, name: String, target: File) {
    val children = assets.list(name).orEmpty()
    if (children.isEmpty()) {
        target.outputStream().use { file ->
            assets.open(name).use { it.copyTo(file) }
            file.fd.sync()
        }
    } else {
        target.mkdirs()
        children.forEach { copy(assets, "$name/$it", File(target, it)) }
    }
}

/**
 * Decode a photo, upright and in sRGB. It shrinks while both sides keep [least] pixels, which is far
 * quicker. For a classifier's frame, pass `Int.MAX_VALUE`, since its tiles are in pixels.
 */
fun Context.picture(photo: Uri, least: Int = 448): Picture {
    val bitmap = ImageDecoder.decodeBitmap(ImageDecoder.createSource(contentResolver, photo)) { decoder, info, _ ->
        decoder.allocator = ImageDecoder.ALLOCATOR_SOFTWARE
        decoder.setTargetColorSpace(ColorSpace.get(ColorSpace.Named.SRGB))
        decoder.setTargetSampleSize(Integer.highestOneBit(maxOf(1, minOf(info.size.width, info.size.height) / least)))
    }
    return bitmap.toPicture().also { bitmap.recycle() }
}

/** Its pixels, in sRGB. It has to be upright already. */
fun Bitmap.toPicture(): Picture {
    val plain = Bitmap.createBitmap(width, height, Bitmap.Config.ARGB_8888)
    val source = if (config == Bitmap.Config.HARDWARE) copy(Bitmap.Config.ARGB_8888, false) else this
    Canvas(plain).drawBitmap(source, null, Rect(0, 0, width, height), null)
    val pixels = ByteBuffer.allocateDirect(plain.byteCount)
    plain.copyPixelsToBuffer(pixels.duplicate())
    return Picture(pixels, width, height, Picture.Format.RGBA_PREMULTIPLIED, plain.rowBytes).also { plain.recycle() }
}
