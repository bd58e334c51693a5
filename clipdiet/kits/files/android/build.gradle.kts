// For the Android Gradle plugin 9 or later, which compiles Kotlin itself.
plugins {
    id("com.android.library")
}

// The module takes only the headers and the native library out of onnxruntime's archive. So the app
// gains neither its Java classes nor anything that its manifest asks for.
val onnxruntime: Configuration = configurations.create("onnxruntime") { isTransitive = false }
val unpacked: File = layout.buildDirectory.dir("onnxruntime").get().asFile
val unpackOnnxruntime = tasks.register<Sync>("unpackOnnxruntime") {
    from(provider { zipTree(onnxruntime.singleFile) }) { include("headers/**", "jni/*/libonnxruntime.so") }
    into(unpacked)
}
tasks.configureEach {
    if (name == "preBuild" || name.startsWith("configureCMake")) dependsOn(unpackOnnxruntime)
}

android {
    namespace = "clipdiet.kit"
    compileSdk = 36
    defaultConfig {
        minSdk = 28
        consumerProguardFiles("consumer-rules.pro")
        ndk { abiFilters += listOf("arm64-v8a", "x86_64") }
        externalNativeBuild {
            cmake { arguments += "-DONNXRUNTIME_ROOT=${unpacked.invariantSeparatorsPath}" }
        }
    }
    externalNativeBuild { cmake { path = file("src/main/cpp/CMakeLists.txt") } }
    sourceSets.named("main") { jniLibs.directories += "${unpacked.invariantSeparatorsPath}/jni" }
}

dependencies {
    add(onnxruntime.name, "com.microsoft.onnxruntime:onnxruntime-android:1.32.0@aar")
@QNN@}
