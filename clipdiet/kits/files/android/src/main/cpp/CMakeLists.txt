cmake_minimum_required(VERSION 3.16)
project(clipdiet_jni C)

# A debug build of an app should not make its searches ten times as slow.
add_compile_options(-O3)
set(CLIPDIET_ONNX_LIBRARY libonnxruntime.so CACHE STRING "")
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_subdirectory(clipdiet)

add_library(clipdiet_jni SHARED jni.c)
target_link_libraries(clipdiet_jni PRIVATE clipdiet_onnx)
# Android 15 and later may have pages of 16 KB.
target_link_options(clipdiet_jni PRIVATE -Wl,-z,max-page-size=16384 -Wl,--no-undefined)

if(NOT ANDROID)
    find_package(JNI)
    target_include_directories(clipdiet_jni PRIVATE ${JAVA_INCLUDE_PATH} ${JAVA_INCLUDE_PATH2})
endif()
