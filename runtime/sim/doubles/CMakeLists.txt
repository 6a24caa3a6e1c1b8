# Unit tests link these, to reach what the shared library hides.
add_library(commfuse_sim_doubles OBJECT
  BlasLtDouble.cpp
  GraphDouble.cpp
  NcclDouble.cpp
  NcclTransfers.cpp
  NcclWindows.cpp
  SimPlatform.cpp
)
target_link_libraries(commfuse_sim_doubles PUBLIC commfuse_sim commfuse_arithmetic)

# The runtime loads this when a rank asks for the device `sim`.
add_library(commfuse_sim_library MODULE)
set_target_properties(commfuse_sim_library PROPERTIES OUTPUT_NAME commfuse_sim)
target_link_libraries(commfuse_sim_library PRIVATE commfuse_sim_doubles)
