add_library(commfuse_sim_rig STATIC Rig.cpp)
target_link_libraries(commfuse_sim_rig PUBLIC commfuse_sim)
set_target_properties(commfuse_sim_rig PROPERTIES POSITION_INDEPENDENT_CODE ON)

# The pytest files load this.
add_library(commfuse_sim_rig_c MODULE RigLibrary.cpp)
target_link_libraries(commfuse_sim_rig_c PRIVATE commfuse_sim_rig)
