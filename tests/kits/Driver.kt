// Lets the Python tests call the Kotlin class, as tests/native/app_driver.c does the C library.
import clipdiet.kit.*
import java.io.File
import java.io.PrintStream
import java.nio.ByteBuffer
import kotlin.concurrent.thread

private lateinit var clipdiet: Clipdiet

private fun Iterator<String>.picture(): Picture {
    val (width, height, format, stride) = List(4) { next().toInt() }
    val bytes = File(next()).readBytes()
    // Every other picture lies in the middle of a direct buffer.
    if (width % 2 == 0) return Picture(bytes, width, height, Picture.Format.entries[format], stride)
    val buffer = ByteBuffer.allocateDirect(5 + bytes.size).position(5).put(bytes).position(5)
    return Picture(buffer, width, height, Picture.Format.entries[format], stride)
}

private fun Iterator<String>.ids(): LongArray? =
    next().takeIf { it != "all" }?.split(",")?.filter { it != "" }?.map(String::toLong)?.toLongArray()

private fun Found.words() = listOf(verdict.ordinal) + hits.flatMap { listOf(it.id, it.score, it.relevance) }

private fun Box.word() = "$x,$y,$width,$height"

/** Searches and adds from several threads, while another closes the handle. */
private fun race(photo: Picture): List<Any> {
    val faults = java.util.Collections.synchronizedSet(mutableSetOf<String>())
    val threads = List(4) { number ->
        thread {
            try {
                while (true) if (number % 2 == 0) clipdiet.add(number.toLong(), photo) else clipdiet.search("a dog")
            } catch (error: ClipdietException) {
                faults += error.message!!
            }
        }
    }
    Thread.sleep(300)
    clipdiet.close()
    threads.forEach(Thread::join)
    return faults.toList()
}

private fun Iterator<String>.answer(): List<Any> {
    when (next()) {
        "open" -> {
            if (::clipdiet.isInitialized) clipdiet.close()
            val kit = Kit(File(next()), File(next()), if (hasNext()) Accelerator.hexagon(File(next())) else null)
            clipdiet = Clipdiet.open(kit)
            return listOfNotNull(clipdiet.fallback?.replace(Regex("\\s"), " "))
        }
        "example" -> return findCats(Kit(File(next()), File(next())), (0L..1L).associateWith { picture() }).map { it.id }
        "text" -> return next().toInt().let { k -> ids().let { clipdiet.search(next(), k, it) } }.words()
        "like" -> return next().toInt().let { k -> ids().let { clipdiet.search(picture(), k, it) } }.words()
        "classify" -> return clipdiet.classify(picture()).run { listOf(label ?: "", score, defect, limit, box.word(), tile.word()) }
        "list" -> return clipdiet.ids().toList()
        "race" -> return race(picture())
        "add" -> clipdiet.add(next().toLong(), picture())
        "remove" -> clipdiet.remove(*ids()!!)
        "compact" -> clipdiet.compact()
        "check" -> clipdiet.check()
        "close" -> clipdiet.close()
    }
    return emptyList()
}

/** Replies go to the file of the first argument, since the JVM and QNN print on the standard output. */
fun main(arguments: Array<String>) {
    val replies = PrintStream(File(arguments[0]).outputStream(), true, "UTF-8")
    for (line in System.`in`.bufferedReader().lineSequence()) {
        val words = try {
            line.split("\t").iterator().answer() + 0
        } catch (error: ClipdietException) {
            listOf(error.message!!, error.status.ordinal)
        }
        replies.println(words.joinToString("\t"))
    }
}
