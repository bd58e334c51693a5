# The library `clipdiet`, and `clipdiet_onnx` where onnxruntime is found.
# -DONNXRUNTIME_ROOT=FOLDER names an unpacked release of that.
cmake_minimum_required(VERSION 3.16)
project(clipdiet C)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(clipdiet STATIC ${sources})
target_include_directories(clipdiet PUBLIC .)
target_link_libraries(clipdiet PUBLIC m Threads::Threads)
set_target_properties(clipdiet PROPERTIES POSITION_INDEPENDENT_CODE ON)

set(CLIPDIET_ONNX_LIBRARY "" CACHE STRING "A file name to load onnxruntime by, in place of linking it")
if(ONNXRUNTIME_ROOT)
    # When cross-compiling, CMake would look for that folder within the target's system.
    set(only_there HINTS "${ONNXRUNTIME_ROOT}" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
endif()
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h ${only_there}
    PATH_SUFFIXES include headers onnxruntime include/onnxruntime
                  onnxruntime/core/session include/onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime ${only_there} PATH_SUFFIXES lib lib64 jni/${ANDROID_ABI})

if(ONNXRUNTIME_INCLUDE_DIR AND (ONNXRUNTIME_LIBRARY OR CLIPDIET_ONNX_LIBRARY))
    add_library(clipdiet_onnx STATIC onnxruntime/onnx.c)
    target_include_directories(clipdiet_onnx PUBLIC onnxruntime)
    target_include_directories(clipdiet_onnx SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
    target_link_libraries(clipdiet_onnx PUBLIC clipdiet)
    set_target_properties(clipdiet_onnx PROPERTIES POSITION_INDEPENDENT_CODE ON)
    if(CLIPDIET_ONNX_LIBRARY)
        target_compile_definitions(clipdiet_onnx PRIVATE CD_ONNX_LIBRARY="${CLIPDIET_ONNX_LIBRARY}")
        target_link_libraries(clipdiet_onnx PUBLIC ${CMAKE_DL_LIBS})
    else()
        target_link_libraries(clipdiet_onnx PUBLIC "${ONNXRUNTIME_LIBRARY}")
    endif()
elseif(ONNXRUNTIME_ROOT)
    message(FATAL_ERROR "${ONNXRUNTIME_ROOT} does not hold onnxruntime's headers and library")
endif()
