commfuse_library(CommFuseCAPI Compiler.cpp LINK CommFusePipelines)

add_library(commfuse_compiler SHARED $<TARGET_OBJECTS:CommFuseCAPI>)
target_link_libraries(commfuse_compiler PRIVATE CommFusePipelines)
target_include_directories(commfuse_compiler INTERFACE ${PROJECT_SOURCE_DIR}/include)
# MLIR tells types apart by the addresses of symbols, so those stay visible.
target_link_options(commfuse_compiler PRIVATE LINKER:--no-undefined)
add_dependencies(commfuse-tools commfuse_compiler)
