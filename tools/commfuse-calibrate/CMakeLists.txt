commfuse_library(CommFuseCalibration
  Csv.cpp
  Fit.cpp
  LeastSquares.cpp
  Machine.cpp
  Measurement.cpp
  NcclLog.cpp
  Report.cpp
  LINK CommFuseCostModel)
commfuse_tool(commfuse-calibrate commfuseCalibrateMain CommFuseCalibration)
