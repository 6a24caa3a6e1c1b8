# A project of its own, as everything in it is instrumented. scripts/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.25)
project(CommFuseFuzzers LANGUAGES C CXX)

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 20)
add_compile_options(-O1 -gline-tables-only -fno-sanitize-recover=all
                    -fsanitize=fuzzer-no-link,address,undefined)
add_link_options(-fsanitize=fuzzer,address,undefined)
add_subdirectory(${root}/runtime runtime EXCLUDE_FROM_ALL)

add_executable(fuzz-ptx FuzzPtx.cpp)
target_link_libraries(fuzz-ptx PRIVATE commfuse_sim)

set(sources ElfFile.cpp Manifest.cpp Tables.cpp)
list(TRANSFORM sources PREPEND ${root}/runtime/core/)
add_executable(fuzz-program FuzzProgram.cpp ${sources})
target_link_libraries(fuzz-program PRIVATE commfuse_runtime_options)

set(sources Children.cpp OutputFile.cpp Safetensors.cpp)
list(TRANSFORM sources PREPEND ${root}/tools/commfuse-run/)
add_executable(fuzz-safetensors FuzzSafetensors.cpp ${sources})
target_include_directories(fuzz-safetensors PRIVATE ${root}/tools/commfuse-run)
target_link_libraries(fuzz-safetensors PRIVATE commfuse_runtime_options)

# The cost model and the generated headers come from the ordinary build.
find_package(MLIR 22.1 REQUIRED CONFIG PATHS /usr/lib/llvm-22/lib/cmake/mlir)
set(sources Csv.cpp Measurement.cpp NcclJson.cpp NcclLog.cpp NcclRun.cpp)
list(TRANSFORM sources PREPEND ${root}/tools/commfuse-calibrate/)
add_executable(fuzz-measurements FuzzMeasurements.cpp ${sources})
target_include_directories(fuzz-measurements SYSTEM PRIVATE
  ${root}/tools/commfuse-calibrate ${root}/include ${root}/runtime/include
  ${root}/build/include ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
target_link_directories(fuzz-measurements PRIVATE ${root}/build/lib)
target_link_libraries(fuzz-measurements
  PRIVATE CommFuseCostModel CommFuseDecompose CommFuseSched CommFuseTarget CommFuseDialect
          CommFuseSupport MLIR LLVM)
