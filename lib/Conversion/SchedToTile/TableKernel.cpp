//===- TableKernel.cpp - What the kernels of table ops share --------------===//

#include "TableKernel.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

static constexpr int64_t kWordBytes = sizeof(uint64_t);
static constexpr int64_t kCountBytes = sizeof(uint32_t);

static KernelAttr generateSpill(const Destination &to) {
  constexpr int64_t kBytes = ::commfuse::abi::kMostInlineOperands * kWordBytes;
  KernelBuilder b(to.module, to.loc, to.name, kWordBytes + kBytes, 1);
  Ptr start = b.pointerParameter(0);
  for (int64_t offset = 0; offset < kBytes; offset += kWordBytes)
    b.store(b.parameter(kWordBytes + offset), start + offset);
  return KernelAttr::get(to.name, 1, 1);
}

NamedAttrList kernel::generateSpillKernel(size_t operands, KernelCache cache) {
  NamedAttrList kernels;
  if (operands > abi::kMostInlineOperands)
    kernels.set("spill", cache("spill_operands", generateSpill));
  return kernels;
}

TableKernel::TableKernel(const Destination &to, Fields fields,
                         int64_t inlineOperands, int64_t threads)
    : b(to.module, to.loc, to.name, fields.end + inlineOperands * kWordBytes,
        threads),
      name(to.name), fields(fields) {
  warpTotals = reserveShared(threads / kWarpSize * kCountBytes);
  if (inlineOperands == 0) {
    operands = b.pointerParameter(fields.operands);
    return;
  }
  // Parameters cannot be indexed, and shared memory can.
  operands = reserveShared(inlineOperands * kWordBytes);
  b.emitIf(b.thread().equals(0), [&] {
    for (int64_t index : llvm::seq(inlineOperands))
      b.store(b.parameter(fields.end + index * kWordBytes),
              operands + index * kWordBytes);
  });
  b.syncTeam();
}

Ptr TableKernel::reserveShared(int64_t bytes) {
  Ptr start = b.sharedMemory() + sharedBytes;
  sharedBytes += llvm::alignTo(bytes, abi::kTensorAlignment);
  return start;
}

KernelAttr TableKernel::describeLaunch(int64_t blocks) const {
  return KernelAttr::get(name.getContext(), name, blocks, b.numThreads(),
                         sharedBytes, /*cluster=*/1, ArrayAttr(),
                         /*dependent=*/false);
}

Int TableKernel::getOperand(Int index) {
  return b.wrap(b.load(b.getI64Type(), operands + index * kWordBytes));
}

Int TableKernel::loadField(Ptr entry, size_t offset) {
  return b.wrap(b.loadInvariant(b.getI64Type(), entry + offset));
}

Int TableKernel::loadIndex(Int tensor, Int bytes, Int index) {
  Ptr element = b.toGlobal(tensor + index.wide() * bytes);
  Type wide = b.getI64Type();
  return b.wrap(b.emitChoice(
      bytes.equals(kWordBytes), wide, [&] { return b.load(wide, element); },
      [&]() -> Value {
        return LLVM::SExtOp::create(b, wide, b.load(b.getI32Type(), element));
      }));
}

Int TableKernel::max(Int first, Int second) {
  return b.wrap(LLVM::UMaxOp::create(b, Value(first), Value(second)));
}

Int TableKernel::toCount(Int index) {
  return index.hasReached(b.i64(0)).select(index.min(abi::kTooMany).narrow(),
                                           abi::kNegative);
}

Int TableKernel::addCounts(Int first, Int second) {
  Int sum = first + second.min(!first);
  return max(max(first, second), sum.min(abi::kTooMany));
}

TableKernel::Sums TableKernel::sumInWarp(Int count) {
  Sums sums{count, count};
  for (int64_t distance = 1; distance < kWarpSize; distance *= 2) {
    Int other = b.wrap(b.shuffle(NVVM::ShflKind::bfly, sums.total, distance));
    Int isAfter = (b.lane() & distance).differs(0);
    sums = {addCounts(sums.running, isAfter.select(other, 0)),
            addCounts(sums.total, other)};
  }
  return sums;
}

TableKernel::Sums TableKernel::sumInBlock(Int count) {
  Sums own = sumInWarp(count);
  b.emitIf(b.lane().equals(0),
           [&] { b.store(own.total, warpTotals + b.warp() * kCountBytes); });
  b.syncTeam();
  Sums sums{own.running, b.i32(0)};
  for (int64_t warp : llvm::seq(b.numThreads() / kWarpSize)) {
    Int other = b.wrap(b.load(b.getI32Type(), warpTotals + warp * kCountBytes));
    sums = {addCounts(sums.running, (b.i32(warp) < b.warp()).select(other, 0)),
            addCounts(sums.total, other)};
  }
  b.syncTeam();
  return sums;
}

Int TableKernel::sumStrided(Int first, Int end, int64_t step,
                            function_ref<Int(Int)> getCount) {
  auto add = [&](Int index, ValueRange sum) -> KernelBuilder::Carried {
    Int count = getCount(index);
    return {addCounts(b.wrap(sum.front()), count)};
  };
  Int from = first.wide(), to = end.wide(), stride = b.i64(step);
  return b.wrap(b.emitFor(from, to, stride, Value(b.i32(0)), add).front());
}

Int TableKernel::encodeFault(Int isBad, abi::Fault kind, Int table, Int rank) {
  Int op = b.parameter(fields.op) * (int64_t{1} << abi::kFaultOpShift);
  Int place =
      table.wide() * (int64_t{1} << abi::kFaultTableShift) | rank.wide();
  return isBad.select(
      op | place | static_cast<int64_t>(kind) << abi::kFaultKindShift, 0);
}

void TableKernel::raiseFault(Int word) {
  Ptr fault = b.pointerParameter(fields.fault);
  b.emitIf(word.differs(0), [&] {
    b.emitAssembly(Type(), {Value(fault), Value(word)},
                   "red.relaxed.gpu.global.max.u64 [$0], $1;", "l,l,~{memory}");
    Value mirror = b.loadInvariant(
        b.getI64Type(), fault + offsetof(abi::FaultState, hostFault));
    b.emitAssembly(Type(), {mirror, Value(word)},
                   "st.relaxed.sys.global.u64 [$0], $1;", "l,l,~{memory}");
  });
}

Int TableKernel::loadFault() {
  // A lookup on another stream may be raising it.
  return b.wrap(
      b.emitAssembly(b.getI64Type(), Value(b.pointerParameter(fields.fault)),
                     "ld.relaxed.gpu.global.u64 $0, [$1];", "=l,l,~{memory}"));
}
