# Finds MLIR and defines how the compiler's libraries and tools are built.

# Debian's place comes last, so that an active conda environment wins.
find_package(MLIR 22.1 REQUIRED CONFIG PATHS /usr/lib/llvm-22/lib/cmake/mlir)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

add_library(CommFuseOptions INTERFACE)
target_include_directories(CommFuseOptions INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/runtime/include)
target_include_directories(CommFuseOptions SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/include ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
# The compiler's own speed lies in LLVM; -O1 halves the time to build it.
target_compile_options(CommFuseOptions INTERFACE -O1 -fno-exceptions -fPIC
  $<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang$<1: >-fno-pch-timestamp>)
# The shared libraries alone: component archives would duplicate their state.
target_link_libraries(CommFuseOptions INTERFACE MLIR LLVM)

file(CONFIGURE OUTPUT Precompiled.cpp CONTENT "")
add_library(CommFusePrecompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
target_link_libraries(CommFusePrecompiled PRIVATE CommFuseOptions)
target_precompile_headers(CommFusePrecompiled PRIVATE lib/Precompiled.h)

function(commfuse_library name)
  cmake_parse_arguments(ARG "" "" "LINK" ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC CommFuseOptions ${ARG_LINK})
  target_precompile_headers(${name} REUSE_FROM CommFusePrecompiled)
  add_dependencies(${name} CommFuseGenerated)
endfunction()

add_custom_target(commfuse-tools DEPENDS commfuse-run)

function(commfuse_tool name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE CommFusePipelines ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tools/common)
  target_compile_definitions(${name} PRIVATE COMMFUSE_VERSION="${PROJECT_VERSION}")
  add_dependencies(commfuse-tools ${name})
endfunction()

# Puts the compiler into a shared library, which exports none of its C++.
function(commfuse_link_privately name)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/Exports.map)
  target_link_libraries(${name} PRIVATE CommFusePipelines)
  target_link_options(${name}
    PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports})
  add_dependencies(commfuse-tools ${name})
endfunction()
