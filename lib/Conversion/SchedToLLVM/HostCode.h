//===- HostCode.h - What the manifest and the code agree on -----*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_HOSTCODE_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_HOSTCODE_H

#include "commfuse-rt/Schema.h"
#include "commfuse/Dialect/Sched.h"

namespace mlir::commfuse {

namespace schema = ::commfuse::schema;

/// A user's own name could clash with the C library's.
inline std::string getEntrySymbol(size_t functionIndex) {
  return "commfuse_entry_" + std::to_string(functionIndex);
}

inline std::string getAlternativeSymbol(size_t schedule, size_t alternative) {
  return "commfuse_schedule_" + std::to_string(schedule) + "_" +
         std::to_string(alternative);
}

/// Ops and steps have their numbers in the manifest in this order.
template <typename OpTy>
SmallVector<OpTy> listInOrder(Operation *root) {
  SmallVector<OpTy> ops;
  root->walk([&](OpTy op) { ops.push_back(op); });
  return ops;
}

/// The runtime knows an alternative's channel, so only a kernel needs its view.
inline SmallVector<Value> getRuntimeOperands(sched::StepOpInterface step) {
  return llvm::filter_to_vector(step->getOperands(), [&](Value operand) {
    return isa<sched::DispatchOp>(step) ||
           !isa<sched::ChannelType>(operand.getType());
  });
}

/// The room that it takes in its alternative's staging memory.
inline int64_t getStagingBytes(sched::TemporaryOp op) {
  return llvm::alignTo(op.getBytes(), abi::kArenaAlignment);
}

/// Adds a function, an abi::ScheduleFunction, before the alternative's
/// schedule.
LogicalResult convertAlternative(sched::AlternativeOp alternative,
                                 StringRef symbol);

/// Of a module that convert-sched-to-llvm is about to convert. The header is
/// left to the caller, but for `constantsBytes`.
FailureOr<schema::Manifest> describeHostCode(ModuleOp module);
std::string toJson(schema::Manifest manifest);

/// These two give all but the steps' kernels.
schema::Exchange describeTables(sched::ExchangeOp op);
schema::Embedding describeTables(sched::EmbeddingOp op);

/// The runtime's enums have the names of the dialects'.
template <typename To, typename From>
To convertEnum(From value) {
  return schema::findByName<To>(std::string_view(stringifyEnum(value))).value();
}

schema::Groups describeGroups(GroupsAttr groups);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_HOSTCODE_H
