find_package(Eigen3 REQUIRED NO_MODULE)

commfuse_library(CommFuseCalibration
  BaseProfile.cpp
  Csv.cpp
  Fit.cpp
  LeastSquares.cpp
  Machine.cpp
  Measurement.cpp
  NcclJson.cpp
  NcclLog.cpp
  NcclRun.cpp
  Report.cpp
  LINK CommFuseCostModel Eigen3::Eigen)
commfuse_tool(commfuse-calibrate commfuseCalibrateMain CommFuseCalibration)
