commfuse_library(CommFuseFrontend Frontend.cpp LINK CommFusePipelines)
target_include_directories(CommFuseFrontend PUBLIC .)
