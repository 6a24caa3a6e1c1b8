set(run ${PROJECT_SOURCE_DIR}/tools/commfuse-run)
add_executable(commfuse-soak OneAddress.cpp Soak.cpp ${run}/OutputFile.cpp ${run}/Safetensors.cpp)
# The runtime's objects, so that its calls of mmap can be wrapped.
target_link_libraries(commfuse-soak
  PRIVATE commfuse_runtime_objects commfuse_sim_doubles commfuse_launch)
target_link_options(commfuse-soak PRIVATE LINKER:--wrap=mmap,--wrap=munmap)
