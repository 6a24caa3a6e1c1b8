//===- KernelBuilder.h - A vocabulary for kernel generators -----*- C++ -*-===//

#ifndef COMMFUSE_LIB_TARGET_KERNELBUILDER_H
#define COMMFUSE_LIB_TARGET_KERNELBUILDER_H

#include "commfuse/Dialect/CommFuse.h"
#include "commfuse/Dialect/Tile.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace mlir::commfuse::kernel {

constexpr int64_t kWarpSize = 32;

/// An unsigned integer of the kernel. Its operators emit pure ops, so the order
/// in which C++ evaluates them does not matter.
class Int {
public:
  /// The right side of an operator: a constant takes the left side's type.
  struct Operand {
    Operand(Int other) : value(other.value) {}
    Operand(int64_t constant) : constant(constant) {}
    Value value;
    int64_t constant = 0;
  };

  Int() = default;
  Int(ImplicitLocOpBuilder &builder, Value value)
      : builder(&builder), value(value) {}
  operator Value() const { return value; }

  Int operator+(Operand other) const { return apply<LLVM::AddOp>(other); }
  Int operator-(Operand other) const { return apply<LLVM::SubOp>(other); }
  Int operator*(Operand other) const { return apply<LLVM::MulOp>(other); }
  Int operator/(Operand other) const { return apply<LLVM::UDivOp>(other); }
  Int operator%(Operand other) const { return apply<LLVM::URemOp>(other); }
  Int operator&(Operand other) const { return apply<LLVM::AndOp>(other); }
  Int operator|(Operand other) const { return apply<LLVM::OrOp>(other); }
  Int operator^(Operand other) const { return apply<LLVM::XOrOp>(other); }
  Int min(Operand other) const { return apply<LLVM::UMinOp>(other); }
  Int divideCeil(int64_t other) const { return (*this + (other - 1)) / other; }
  Int operator!() const { return *this ^ -1; }

  Int operator<(Operand other) const { return compare(Predicate::ult, other); }
  Int equals(Operand other) const { return compare(Predicate::eq, other); }
  Int differs(Operand other) const { return compare(Predicate::ne, other); }
  /// Whether this counter is at or past `target`, even if it has wrapped.
  Int hasReached(Int target) const {
    return (*this - target).compare(Predicate::sge, 0);
  }

  /// As 64 bits.
  Int wide() const;
  /// As 32 bits.
  Int narrow() const;
  /// `ifTrue` where this i1 is set, or else `ifFalse`.
  Int select(Int ifTrue, Operand ifFalse) const;

private:
  using Predicate = LLVM::ICmpPredicate;

  Value materialize(Operand operand) const;
  Int compare(Predicate predicate, Operand other) const;
  template <typename OpTy>
  Int apply(Operand other) const {
    return {*builder, OpTy::create(*builder, value, materialize(other))};
  }

  ImplicitLocOpBuilder *builder = nullptr;
  Value value;
};

/// An address in global or shared memory. Offsets are in bytes.
class Ptr {
public:
  Ptr() = default;
  Ptr(ImplicitLocOpBuilder &builder, Value value)
      : builder(&builder), value(value) {}
  operator Value() const { return value; }

  Ptr operator+(Int bytes) const;
  Ptr operator+(int64_t bytes) const;

private:
  ImplicitLocOpBuilder *builder = nullptr;
  Value value;
};

/// Whole warps of a block that work together.
struct Team {
  int64_t firstThread, threads;
  /// Barrier 0 is the whole block's.
  int64_t barrier;
};

/// Builds one kernel, whose parameters are the 64-bit fields of a struct, and
/// then tensor maps.
class KernelBuilder : public ImplicitLocOpBuilder {
public:
  KernelBuilder(gpu::GPUModuleOp module, Location loc, StringAttr name,
                size_t parameterBytes, int64_t threads, size_t tensorMaps = 0,
                int64_t cluster = 1);

  /// Inserts before `op`, which is in a kernel. Its team is one warp.
  KernelBuilder(Operation *op, OpBuilder::Listener *listener);

  gpu::GPUModuleOp getModule() const { return module; }

  /// `offset` is that of the field.
  Int parameter(size_t offset);
  Ptr pointerParameter(size_t offset) { return toGlobal(parameter(offset)); }
  /// The parameter at `offset`, or a constant if it can only be 1.
  Int batch(size_t offset, int64_t maxBatch) {
    return maxBatch == 1 ? i64(1) : parameter(offset);
  }
  Value tensorMap(size_t index);
  Ptr toGlobal(Int address);
  /// The start of dynamic shared memory.
  Ptr sharedMemory();
  /// Words of 32 bits in global memory, which are zero when the module is
  /// loaded.
  Ptr globalWords(StringRef name, int64_t count = 1);

  /// Room for one value of this thread.
  Value allocate(Type type);

  Ptr wrapPointer(Value value) { return {*this, value}; }
  Int wrap(Value value) { return {*this, value}; }
  Int constant(Type type, int64_t value);
  Int i1(bool value) { return constant(getI1Type(), value); }
  Int i32(int64_t value) { return constant(getI32Type(), value); }
  Int i64(int64_t value) { return constant(getI64Type(), value); }

  /// Within `body`, thread numbers and barriers are those of `inner`.
  void asTeam(Team inner, function_ref<void()> body);
  int64_t numThreads() const { return team.threads; }
  Int thread();
  Int lane() { return thread() % kWarpSize; }
  Int warp() { return thread() / kWarpSize; }
  /// The same, in a form that ptxas knows to be equal in all lanes.
  Int uniformWarp() { return wrap(shuffle(NVVM::ShflKind::idx, warp(), 0)); }
  Int block();
  Int numBlocks();

  /// Plain accesses, aligned to their size or to 16 bytes.
  Value load(Type type, Ptr from);
  void store(Value value, Ptr to);
  /// Touches no memory unless `isValid`.
  Value loadOrZero(Type type, Ptr from, Int isValid);
  /// For memory that no one writes while the kernel runs.
  Value loadInvariant(Type type, Ptr from);
  /// The type that moves `bytes`, a power of two up to 16, in one access.
  Type getTransferType(int64_t bytes);

  Ptr select(Int condition, Ptr ifTrue, Ptr ifFalse);
  Value createVector(ArrayRef<Value> elements);
  SmallVector<Value> unpackStruct(Value aggregate);

  /// `value` as the lane that `kind` and `lane` name has it.
  Value shuffle(NVVM::ShflKind kind, Value value, int64_t lane);
  void syncWarp();
  void syncTeam();
  /// A barrier that also tells whether `condition` held in any thread.
  Int syncTeamAny(Int condition);

  /// For what NVVM has no op. It keeps its place among the kernel's effects.
  /// `result` may be null.
  Value emitAssembly(Type result, ValueRange operands, StringRef text,
                     StringRef constraints);

  void emitIf(Int condition, function_ref<void()> body,
              function_ref<void()> otherwise = {});
  Value emitChoice(Int condition, Type type, function_ref<Value()> body,
                   function_ref<Value()> otherwise);
  /// The value of `body`, or zero where it does not run.
  Value emitIfOrZero(Int condition, Type type, function_ref<Value()> body);
  void emitFor(Int from, Int to, Int step, function_ref<void(Int)> body);
  /// Shares out the 64-bit numbers below `count` among all threads of the grid.
  void forEachInGrid(Int count, function_ref<void(Int)> body);
  /// Shares out those from `from` to `to` among the team. A thread calls `load`
  /// for `atOnce` of them before it calls `use`, so that they are in flight
  /// together.
  void forEachInTeam(Int from, Int to, int64_t atOnce, Type type,
                     function_ref<Value(Int)> load,
                     function_ref<void(Int, Value)> use);
  using Carried = SmallVector<Value>;
  Carried emitFor(Int from, Int to, Int step, ValueRange initial,
                  function_ref<Carried(Int, ValueRange)> body);
  Carried emitWhile(ValueRange initial, function_ref<Int(ValueRange)> condition,
                    function_ref<Carried(ValueRange)> body);
  /// Runs `body` until its first value is true, and returns its other values.
  Carried emitUntil(TypeRange types, function_ref<Carried()> body);

private:
  gpu::GPUModuleOp module;
  LLVM::LLVMFuncOp function;
  size_t firstTensorMap;
  Team team;
};

/// A thread's integer that changes, which LLVM keeps in a register.
class Variable {
public:
  Variable(KernelBuilder &b, Int initial);
  Int get();
  void set(Int value);

private:
  KernelBuilder &b;
  Type type;
  Value slot;
};

/// The largest access, up to 16 bytes, that suits every multiple of `bytes`.
inline int64_t getWidestAccess(int64_t bytes) {
  return llvm::MinAlign(bytes, abi::kTensorAlignment);
}

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_TARGET_KERNELBUILDER_H
