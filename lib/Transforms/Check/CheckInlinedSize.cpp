//===- CheckInlinedSize.cpp - Bounds what the inliner makes ---------------===//

#include "commfuse/Transforms/Passes.h"

#include "mlir/Analysis/CallGraph.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/CallInterfaces.h"
#include "llvm/ADT/SCCIterator.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CHECKINLINEDSIZE
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;

namespace {
struct CheckInlinedSizePass
    : mlir::commfuse::impl::CheckInlinedSizeBase<CheckInlinedSizePass> {
  void runOnOperation() override {
    constexpr int64_t kMostOps = 1'000'000;
    // The inliner cannot look up symbols around an op that it does not know.
    WalkResult walk = getOperation().walk<WalkOrder::PreOrder>(
        [](Operation *op) -> WalkResult {
          if (op->isRegistered())
            return success();
          return emitError(op->getLoc())
                 << "unsupported op '" << op->getName() << "'";
        });
    if (walk.wasInterrupted())
      return signalPassFailure();

    const CallGraph &graph = getAnalysis<CallGraph>();
    SymbolTableCollection symbols;
    DenseMap<CallGraphNode *, int64_t> sizes;
    // Callees come first.
    for (auto cycle = llvm::scc_begin(&graph); !cycle.isAtEnd(); ++cycle) {
      for (CallGraphNode *node : *cycle) {
        if (node->isExternal())
          continue;
        int64_t ops = 0;
        node->getCallableRegion()->walk([&](Operation *op) {
          auto call = dyn_cast<CallOpInterface>(op);
          ops += call ? sizes.lookup(graph.resolveCallable(call, symbols)) : 1;
        });
        sizes[node] = ops;
        if (ops <= kMostOps)
          continue;
        emitError(node->getCallableRegion()->getLoc())
            << "with its calls inlined, this function has more than the limit "
            << "of " << kMostOps << " ops; use a loop";
        return signalPassFailure();
      }
    }
    markAllAnalysesPreserved();
  }
};
} // namespace
