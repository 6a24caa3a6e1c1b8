//===- SpecializeSchedules.cpp - Which buffers are temporaries ------------===//

#include "Views.h"

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/Sched.h"

#include <map>

namespace mlir::commfuse {
#define GEN_PASS_DEF_SPECIALIZESCHEDULES
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static bool letsPeersIntoScratch(sched::ScheduleOp schedule) {
  WalkResult walk = schedule.walk([](Operation *op) {
    auto reduce = dyn_cast<sched::AllReduceKernelOp>(op);
    bool does = reduce ? reduce.getAlgorithm() == Algorithm::Multimem
                       : isa<sched::ExchangeOp>(op);
    return WalkResult(failure(does));
  });
  return walk.wasInterrupted();
}

namespace {
struct SpecializeSchedulesPass
    : mlir::commfuse::impl::SpecializeSchedulesBase<SpecializeSchedulesPass> {
  void runOnOperation() override {
    // By schedule, and then by the operands that are in the arena.
    llvm::MapVector<StringAttr, std::map<SmallVector<unsigned>,
                                         SmallVector<sched::ExecuteOp>>>
        uses;
    getOperation().walk([&](sched::ExecuteOp execute) {
      SmallVector<unsigned> places;
      for (OpOperand &operand : execute->getOpOperands())
        if (isInScratch(operand.get()))
          places.push_back(operand.getOperandNumber());
      uses[execute.getScheduleAttr().getAttr()][places].push_back(execute);
    });

    SymbolTable symbols(getOperation());
    for (auto &[name, variants] : uses) {
      auto general = symbols.lookup<sched::ScheduleOp>(name);
      if (!general || !letsPeersIntoScratch(general))
        continue;
      for (auto &[places, executes] : variants) {
        auto special = cast<sched::ScheduleOp>(general->clone());
        for (unsigned place : places)
          special.setArgAttr(place, sched::ScheduleOp::kInScratchAttr,
                             UnitAttr::get(&getContext()));
        StringAttr symbol = symbols.insert(special, general->getIterator());
        for (sched::ExecuteOp execute : executes)
          execute.setSchedule(symbol);
      }
      symbols.erase(general);
    }
  }
};
} // namespace
