# cmake -B build -DONNXRUNTIME_ROOT=FOLDER && cmake --build build && ctest --test-dir build
#
# In a project of your own: add_subdirectory(KIT/clipdiet), and link clipdiet_onnx or clipdiet.
cmake_minimum_required(VERSION 3.16)
project(clipdiet_kit C)
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
add_subdirectory(clipdiet)
enable_testing()

set(model "${PROJECT_SOURCE_DIR}/@MODEL@")
set(format "@FORMAT@")

add_executable(golden golden.c)
target_link_libraries(golden clipdiet)
add_test(NAME golden COMMAND golden "${model}")

if(TARGET clipdiet_onnx AND format STREQUAL "onnx")
    target_link_libraries(golden clipdiet_onnx)
    target_compile_definitions(golden PRIVATE WITH_ONNX)

    add_executable(example example.c)
    target_link_libraries(example clipdiet_onnx)
    add_test(NAME example COMMAND example "${model}" @EXAMPLE_ARGUMENTS@ "${PROJECT_SOURCE_DIR}/sample.ppm")

    add_executable(clipdiet-bench bench.c)
    target_link_libraries(clipdiet-bench clipdiet_onnx)
else()
    message(STATUS "No onnxruntime, or no ONNX files: the golden test will not run the networks")
endif()
