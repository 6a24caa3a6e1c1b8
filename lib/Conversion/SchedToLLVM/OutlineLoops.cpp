//===- OutlineLoops.cpp - A function for each loop nest of a CPU ----------===//

#include "Conversion/LinalgToKernels/IndexUpdates.h"

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse/Batch.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_OUTLINELOOPS
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;

namespace {
/// What an op needs from the function around it.
struct Captures {
  void addInputsOf(Operation *op) {
    SetVector<Value> inputs(op->operand_begin(), op->operand_end());
    getUsedValuesDefinedAbove(op->getRegions(), inputs);
    for (Value input : inputs) {
      // With its views inside, LLVM knows their strides and how they overlap.
      Operation *producer = input.getDefiningOp();
      if (!isa_and_present<arith::ConstantOp, memref::SubViewOp, memref::CastOp,
                           memref::ExpandShapeOp, memref::CollapseShapeOp>(
              producer))
        parameters.insert(input);
      else if (!copied.contains(producer))
        addInputsOf(producer);
    }
    copied.insert(op);
  }

  SetVector<Value> parameters;
  /// Each after those that it uses.
  SetVector<Operation *> copied;
};

struct OutlineLoopsPass
    : mlir::commfuse::impl::OutlineLoopsBase<OutlineLoopsPass> {
  void runOnOperation() override {
    SmallVector<Operation *> nests;
    getOperation().walk<WalkOrder::PreOrder>(
        [&](DestinationStyleOpInterface op) {
          auto structured = dyn_cast<linalg::LinalgOp>(*op);
          if ((structured ? structured.getNumLoops() != 0
                          : isa<mlir::commfuse::IndexUpdateOp>(op)) &&
              op.hasPureBufferSemantics() &&
              SymbolTable::getNearestSymbolTable(op) == getOperation())
            nests.push_back(op);
          return WalkResult::skip();
        });
    SymbolTable symbols(getOperation());
    llvm::StringMap<func::FuncOp> functionsByText;
    for (Operation *nest : nests) {
      Captures captures;
      captures.addInputsOf(nest);
      func::FuncOp function = createFunction(nest->getLoc(), captures);
      std::string text;
      llvm::raw_string_ostream stream(text);
      function.print(stream,
                     OpPrintingFlags().useLocalScope().printGenericOpForm());
      auto [entry, isNew] = functionsByText.try_emplace(text, function);
      if (isNew) {
        function.setName("commfuse_loops_" +
                         std::to_string(functionsByText.size()));
        symbols.insert(function);
      } else {
        function.erase();
      }
      IRRewriter(nest).replaceOpWithNewOp<func::CallOp>(
          nest, entry->second, captures.parameters.getArrayRef());
    }
  }

  func::FuncOp createFunction(Location loc, const Captures &captures) {
    OpBuilder builder(&getContext());
    ValueRange parameters = captures.parameters.getArrayRef();
    auto function = func::FuncOp::create(
        loc, "loops", builder.getFunctionType(parameters.getTypes(), {}));
    function.setPrivate();
    builder.setInsertionPointToStart(function.addEntryBlock());
    IRMapping mapping;
    mapping.map(parameters, function.getArguments());
    for (Operation *op : captures.copied)
      builder.clone(*op, mapping)->removeAttr(mlir::commfuse::kMaxElementsAttr);
    func::ReturnOp::create(builder, loc);
    function.walk(mlir::commfuse::lowerToLoops);
    return function;
  }
};
} // namespace
