# Finds MLIR and defines how the compiler's libraries and tools are built.

# Debian's place comes last, so that an active conda environment wins.
find_package(MLIR 22.1 REQUIRED CONFIG PATHS /usr/lib/llvm-22/lib/cmake/mlir)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

add_library(CommFuseOptions INTERFACE)
target_include_directories(CommFuseOptions INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/lib ${PROJECT_SOURCE_DIR}/runtime/include)
target_include_directories(CommFuseOptions SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/include ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
# The compiler's own speed lies in LLVM; -O1 halves the time to build it.
target_compile_options(CommFuseOptions INTERFACE -O1 -fno-exceptions -fPIC
  $<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang$<1: >-fno-pch-timestamp>)
if(NOT COMMFUSE_SELF_CONTAINED)
  # The shared libraries alone: component archives would duplicate their state.
  target_link_libraries(CommFuseOptions INTERFACE MLIR LLVM)
endif()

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

# `name`.cpp defines `entry` in place of main, so that all tools can lie in one library.
function(commfuse_tool name entry)
  add_library(${name}-entry OBJECT ${name}.cpp)
  target_link_libraries(${name}-entry PUBLIC CommFusePipelines ${ARGN})
  target_include_directories(${name}-entry PRIVATE ${PROJECT_SOURCE_DIR}/tools/common)
  target_compile_definitions(${name}-entry PRIVATE COMMFUSE_VERSION="${PROJECT_VERSION}")
  file(CONFIGURE OUTPUT main.c CONTENT
    "int ${entry}(int, char **);\nint main(int argc, char **argv) { return ${entry}(argc, argv); }\n")
  add_executable(${name} ${CMAKE_CURRENT_BINARY_DIR}/main.c)
  if(COMMFUSE_SELF_CONTAINED)
    target_link_libraries(commfuse_compiler PRIVATE ${name}-entry)
    target_link_libraries(${name} PRIVATE commfuse_compiler)
  else()
    target_link_libraries(${name} PRIVATE ${name}-entry)
  endif()
  add_dependencies(commfuse-tools ${name})
endfunction()

# Puts the compiler into a shared library, which exports none of its C++.
function(commfuse_link_privately name)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/Exports.map)
  if(COMMFUSE_SELF_CONTAINED)
    # With a private MLIR, there is nothing to share.
    set(exports ${PROJECT_SOURCE_DIR}/runtime/api/Runtime.map)
  endif()
  target_link_libraries(${name} PRIVATE CommFusePipelines)
  target_link_options(${name}
    PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports})
  add_dependencies(commfuse-tools ${name})
endfunction()
