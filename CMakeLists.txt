cmake_minimum_required(VERSION 3.25)
project(CommFuse VERSION 0.1.0 LANGUAGES C CXX)

option(COMMFUSE_BUILD_COMPILER "Build the compiler, which needs MLIR" ON)
option(COMMFUSE_BUILD_TESTS "Build the tests and benchmarks" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options(-Wall -Wextra -Wno-unused-parameter
                    -Wno-missing-field-initializers)

add_subdirectory(runtime)
if(COMMFUSE_BUILD_TESTS)
  add_subdirectory(test)
endif()
