//===- commfuse-opt.cpp - Runs passes -------------------------------------===//

#include "commfuse/Pipelines/Pipelines.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::commfuse::registerDialects(registry);
  mlir::commfuse::registerPasses();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Runs commfuse's passes\n", registry));
}
