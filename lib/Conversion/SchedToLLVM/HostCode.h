//===- HostCode.h - What the manifest and the code agree on -----*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_HOSTCODE_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_HOSTCODE_H

#include "commfuse/Dialect/CommFuse.h"

#include "llvm/Support/JSON.h"

namespace mlir::commfuse {

/// A user's own name could clash with the C library's.
inline std::string getEntrySymbol(size_t functionIndex) {
  return "commfuse_entry_" + std::to_string(functionIndex);
}

/// In the order of the manifest's table.
inline SmallVector<LaunchOp> getLaunches(ModuleOp module) {
  SmallVector<LaunchOp> launches;
  module.walk([&](LaunchOp launch) { launches.push_back(launch); });
  return launches;
}

/// The `tables` of a table op.
llvm::json::Array describeTables(LaunchOp launch);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_HOSTCODE_H
