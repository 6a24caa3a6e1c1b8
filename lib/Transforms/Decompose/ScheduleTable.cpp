//===- ScheduleTable.cpp - Keeps each schedule of a module once -----------===//

#include "ScheduleTable.h"

using namespace mlir;
using namespace mlir::commfuse;

sched::ExecuteOp ScheduleTable::execute(OpBuilder &builder, Location loc,
                                        const Recipe &recipe, ValueRange inputs,
                                        ValueRange outputs) {
  SmallVector<Value> operands(inputs);
  llvm::append_range(operands, outputs);
  SmallVector<Attribute> key = {builder.getStringAttr(recipe.label),
                                builder.getIndexAttr(recipe.maxBatch)};
  for (Attribute part : {Attribute(recipe.groups), recipe.key})
    key.push_back(part ? part : builder.getUnitAttr());
  for (Value operand : operands) {
    key.push_back(TypeAttr::get(operand.getType()));
    if (varies(operand))
      key.push_back(builder.getIndexAttr(*findBound(operand)));
  }

  sched::ScheduleOp &schedule = known[builder.getArrayAttr(key)];
  if (!schedule) {
    ScheduleBuilder b(loc, recipe.label, recipe.groups, recipe.maxBatch, forGpu,
                      operands);
    b.tunes = tunes && recipe.takesAnyData;
    recipe.build(b);
    schedule = b.take().release();
    auto alternatives = schedule.getOps<sched::AlternativeOp>();
    if (b.tunes && (!llvm::hasSingleElement(alternatives) ||
                    (*alternatives.begin()).getRival()))
      schedule.setTrialResults(outputs.size());
    // A number keeps the search for a free name short.
    schedule.setName((recipe.label + "_" + Twine(known.size() - 1)).str());
    symbols.insert(schedule);
  }
  return sched::ExecuteOp::create(builder, loc, schedule, inputs, outputs);
}
