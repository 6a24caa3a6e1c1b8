//===- Plugin.cpp - The dialect and passes for a stock mlir-opt -----------===//

#include "commfuse/Pipelines/Pipelines.h"

#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

using namespace mlir;

extern "C" DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "commfuse", COMMFUSE_VERSION,
          [](DialectRegistry *registry) {
            mlir::commfuse::registerDialects(*registry);
          }};
}

extern "C" PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "commfuse", COMMFUSE_VERSION,
          mlir::commfuse::registerPasses};
}
