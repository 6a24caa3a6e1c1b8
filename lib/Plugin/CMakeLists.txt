add_library(CommFusePlugin MODULE Plugin.cpp)
set_target_properties(CommFusePlugin PROPERTIES PREFIX "")
target_compile_definitions(CommFusePlugin PRIVATE COMMFUSE_VERSION="${PROJECT_VERSION}")
commfuse_link_privately(CommFusePlugin)
