target_sources(commfuse_runtime_objects PRIVATE
  BlasLtDouble.cpp
  GraphDouble.cpp
  NcclDouble.cpp
  NcclTransfers.cpp
  NcclWindows.cpp
  SimPlatform.cpp
)
