cmake_minimum_required(VERSION 3.25)
project(CommFuseRuntime LANGUAGES CXX)

find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# What every part of the runtime, and its unit tests, compile with.
add_library(commfuse_runtime_options INTERFACE)
target_compile_features(commfuse_runtime_options INTERFACE cxx_std_20)
target_include_directories(commfuse_runtime_options INTERFACE . include)
target_link_libraries(commfuse_runtime_options
  INTERFACE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(sim)

# commfuse-run has this too, to join the processes of mpirun.
add_library(commfuse_mpi STATIC mpi/Mpi.cpp mpi/Network.cpp)
target_link_libraries(commfuse_mpi PUBLIC commfuse_runtime_options)

# oneDNN's own CMake package asks for an OpenCL SDK, which the CPU does not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)

# Unit tests link these, to reach what the shared library hides.
add_library(commfuse_runtime_objects OBJECT
  api/Checks.cpp
  api/Connection.cpp
  api/Context.cpp
  api/Rank.cpp
  api/Runtime.cpp
  api/Trace.cpp
  core/Bootstrap.cpp
  core/CallLog.cpp
  core/Directory.cpp
  core/ElfFile.cpp
  core/Faults.cpp
  core/Hosts.cpp
  core/Manifest.cpp
  core/Program.cpp
  core/SharedMemory.cpp
  core/Tables.cpp
  core/UpdatedTables.cpp
  cpu/AllReduce.cpp
  cpu/Arithmetic.cpp
  cpu/Channel.cpp
  cpu/CpuDevice.cpp
  cpu/Embeddings.cpp
  cpu/Gemms.cpp
  cpu/NetworkChannel.cpp
  cpu/NetworkOps.cpp
  cpu/Ops.cpp
  cpu/RemoteMemory.cpp
  cpu/Roster.cpp
  cpu/TableExchange.cpp
  cpu/Workspace.cpp
  cuda/Alarm.cpp
  cuda/CallersCommunicator.cpp
  cuda/Channels.cpp
  cuda/Communicator.cpp
  cuda/Discovery.cpp
  cuda/EventClock.cpp
  cuda/Gpu.cpp
  cuda/GpuDevice.cpp
  cuda/GpuProgram.cpp
  cuda/GraphCalls.cpp
  cuda/KernelOps.cpp
  cuda/Kernels.cpp
  cuda/LibraryGemms.cpp
  cuda/LibraryOps.cpp
  cuda/Loaders.cpp
  cuda/Monitor.cpp
  cuda/PeerAccess.cpp
  cuda/PeerMemory.cpp
  cuda/Pipeline.cpp
  cuda/Progress.cpp
  cuda/RemoteCalls.cpp
  cuda/SharedLibrary.cpp
  cuda/StandIns.cpp
  cuda/TableOps.cpp
  cuda/Tracing.cpp
  cuda/Window.cpp
  cuda/Workspace.cpp
)
add_subdirectory(sim/doubles)
target_include_directories(commfuse_runtime_objects
  SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(commfuse_runtime_objects
  PUBLIC commfuse_runtime_options commfuse_mpi commfuse_sim ${DNNL_LIBRARY})

# NVTX is headers alone, and does nothing until a profiler attaches.
find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h
  HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
if(NVTX_INCLUDE_DIR)
  set_source_files_properties(cuda/Tracing.cpp
    PROPERTIES COMPILE_OPTIONS -isystem${NVTX_INCLUDE_DIR})
endif()

add_library(commfuse_runtime SHARED)
target_link_libraries(commfuse_runtime PRIVATE commfuse_runtime_objects)
target_include_directories(commfuse_runtime
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/Runtime.map)
set_target_properties(commfuse_runtime PROPERTIES LINK_DEPENDS ${exports})
target_link_options(commfuse_runtime PRIVATE LINKER:--version-script=${exports})
# A sanitizer's own functions come from the executable.
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  target_link_options(commfuse_runtime PRIVATE LINKER:--no-undefined)
endif()
