//===- ScheduleTable.h - Keeps each schedule of a module once ---*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_DECOMPOSE_SCHEDULETABLE_H
#define COMMFUSE_LIB_TRANSFORMS_DECOMPOSE_SCHEDULETABLE_H

#include "ScheduleBuilder.h"

namespace mlir::commfuse {

class ScheduleTable {
public:
  /// What a schedule is made from, besides the types of its operands.
  struct Recipe {
    StringRef label;
    /// May be null.
    GroupsAttr groups;
    /// 1 unless its sizes vary.
    int64_t maxBatch;
    /// Equal wherever `build` would do the same. May be null.
    Attribute key;
    function_ref<void(ScheduleBuilder &)> build;
    /// Whether any data in its operands is valid.
    bool takesAnyData = false;
  };

  ScheduleTable(ModuleOp module, bool forGpu, bool tunes = false)
      : forGpu(forGpu), tunes(tunes), symbols(module) {}

  sched::ExecuteOp execute(OpBuilder &builder, Location loc,
                           const Recipe &recipe, ValueRange inputs,
                           ValueRange outputs);

  const bool forGpu, tunes;

private:
  SymbolTable symbols;
  DenseMap<Attribute, sched::ScheduleOp> known;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_DECOMPOSE_SCHEDULETABLE_H
