add_executable(commfuse-bench-cpu CpuOverhead.cpp)
target_include_directories(commfuse-bench-cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(commfuse-bench-cpu PRIVATE commfuse_launch ${DNNL_LIBRARY})

find_package(CLI11 2.1 REQUIRED)
add_executable(commfuse-bench-gpu GpuComparison.cpp)
target_link_libraries(commfuse-bench-gpu PRIVATE commfuse_launch CLI11::CLI11)

# cpu_peers.py compiles these anew for each MPI. Here they are checked and linted.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(commfuse-bench-mpi MpiAllReduce.cpp)
  target_link_libraries(commfuse-bench-mpi PRIVATE commfuse_launch MPI::MPI_CXX)
  add_executable(commfuse-bench-mpi-tables MpiTables.cpp)
  target_link_libraries(commfuse-bench-mpi-tables PRIVATE commfuse_launch MPI::MPI_CXX)
endif()
