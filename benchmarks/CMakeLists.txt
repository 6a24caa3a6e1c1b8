add_executable(commfuse-bench-cpu CpuOverhead.cpp)
target_include_directories(commfuse-bench-cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(commfuse-bench-cpu PRIVATE commfuse_launch ${DNNL_LIBRARY})

find_package(CLI11 2.1 REQUIRED)
add_executable(commfuse-bench-gpu GpuComparison.cpp)
target_link_libraries(commfuse-bench-gpu PRIVATE commfuse_launch CLI11::CLI11)
