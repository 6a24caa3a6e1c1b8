//===- SchedDialect.cpp - Registration ------------------------------------===//

#include "commfuse/Dialect/Sched.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/Interfaces/FoldInterfaces.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::commfuse::sched;

#include "commfuse/Dialect/Sched/SchedDialect.cpp.inc"
#include "commfuse/Dialect/Sched/SchedEnums.cpp.inc"
#include "commfuse/Dialect/Sched/SchedInterfaces.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "commfuse/Dialect/Sched/SchedAttrs.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "commfuse/Dialect/Sched/SchedTypes.cpp.inc"

#define GET_OP_CLASSES
#include "commfuse/Dialect/Sched/SchedOps.cpp.inc"

namespace {
/// Each alternative becomes a function, and so keeps its own constants.
struct KeepConstants : DialectFoldInterface {
  using DialectFoldInterface::DialectFoldInterface;

  bool shouldMaterializeInto(Region *region) const final {
    return isa<AlternativeOp>(region->getParentOp());
  }
};
} // namespace

void SchedDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "commfuse/Dialect/Sched/SchedAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "commfuse/Dialect/Sched/SchedOps.cpp.inc"
      >();
  addTypes<BufferType, ChannelType, TokenType>();
  addInterfaces<KeepConstants>();
}
