//===- CollectiveKernels.cpp - The two ends of an epoch -------------------===//

#include "Channel.h"
#include "Kernels.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::AcquireParameters;
using ::commfuse::abi::CollectParameters;

KernelAttr kernel::generateAcquire(const Destination &to, int64_t members) {
  int64_t threads = llvm::alignTo(members, kWarpSize);
  KernelBuilder b(to.module, to.loc, to.name, sizeof(AcquireParameters),
                  threads);
  Channel channel(b, b.pointerParameter(offsetof(AcquireParameters, view)),
                  b.parameter(offsetof(AcquireParameters, op)), members);
  channel.awaitReleases(b.i32(0), b.i32(members - 1));
  channel.writeStamp();
  return KernelAttr::get(to.name, 1, threads);
}

static Value combine(KernelBuilder &b, Reduction reduction, Value x, Value y) {
  bool isFloat = isa<FloatType>(getElementTypeOrSelf(x));
  switch (reduction) {
  case Reduction::Sum:
  case Reduction::Avg:
    return isFloat ? Value(LLVM::FAddOp::create(b, x, y))
                   : LLVM::AddOp::create(b, x, y);
  case Reduction::Min:
    return isFloat ? Value(LLVM::MinimumOp::create(b, x, y))
                   : LLVM::SMinOp::create(b, x, y);
  case Reduction::Max:
    return isFloat ? Value(LLVM::MaximumOp::create(b, x, y))
                   : LLVM::SMaxOp::create(b, x, y);
  }
  llvm_unreachable("unknown reduction");
}

/// Reduces one vector of each chunk, in member order and in at least f32.
static Value reduce(KernelBuilder &b, Reduction reduction, VectorType stored,
                    ArrayRef<Ptr> sources) {
  bool widens = isa<BFloat16Type, Float16Type>(stored.getElementType());
  VectorType working = widens ? stored.clone(b.getF32Type()) : stored;
  Value total;
  for (Ptr source : sources) {
    Value term = b.load(stored, source);
    if (widens)
      term = LLVM::FPExtOp::create(b, working, term);
    total = total ? combine(b, reduction, total, term) : term;
  }
  if (reduction == Reduction::Avg) {
    Attribute count = b.getFloatAttr(working.getElementType(), sources.size());
    total = LLVM::FDivOp::create(
        b, total,
        LLVM::ConstantOp::create(b, working,
                                 DenseElementsAttr::get(working, count)));
  }
  return widens ? LLVM::FPTruncOp::create(b, stored, total) : total;
}

KernelAttr kernel::generateCollect(const Destination &to,
                                   const CollectSpec &spec) {
  constexpr int64_t kThreads = 256, kMostBlocks = 1024;
  int64_t fewestBytes = getSizeInBytes(spec.chunk) / spec.maxBatch;
  int64_t width = getWidestAccess(fewestBytes);
  Type element = spec.chunk.getElementType();
  auto vector = VectorType::get({width / getElementBytes(element)}, element);

  KernelBuilder b(to.module, to.loc, to.name, sizeof(CollectParameters),
                  kThreads);
  Channel channel(b, b.pointerParameter(offsetof(CollectParameters, view)),
                  b.parameter(offsetof(CollectParameters, op)), spec.members);
  Int chunkBytes =
      spec.maxBatch == 1
          ? b.i64(fewestBytes)
          : b.parameter(offsetof(CollectParameters, batch)) * fewestBytes;
  Ptr own = b.pointerParameter(offsetof(CollectParameters, own));
  Ptr result = b.pointerParameter(offsetof(CollectParameters, result));
  Ptr data = channel.getData(channel.getIndex());

  auto collectAt = [&](Int offset) {
    SmallVector<Ptr> sources;
    for (int64_t member : llvm::seq(spec.members)) {
      Int isOwn = channel.getIndex().equals(member);
      sources.push_back(b.select(isOwn, own, data + chunkBytes * member) +
                        offset);
    }
    if (spec.reduction)
      return b.store(reduce(b, *spec.reduction, vector, sources),
                     result + offset);
    for (auto [member, source] : llvm::enumerate(sources)) {
      Value piece = b.load(b.getTransferType(width), source);
      b.store(piece, result + offset + chunkBytes * member);
    }
  };
  Int gaveUp = channel.awaitArrivals(b.i32(0), b.i32(spec.members - 1));
  b.emitIf(!b.syncTeamAny(gaveUp), [&] {
    Int first = (b.block() * kThreads + b.thread()).wide() * width;
    Int step = b.numBlocks().wide() * (kThreads * width);
    b.emitFor(first, chunkBytes, step, collectAt);
  });
  channel.finishEpoch();

  int64_t blocks =
      llvm::divideCeil(getSizeInBytes(spec.chunk), kThreads * width);
  return KernelAttr::get(to.name, std::min(blocks, kMostBlocks), kThreads);
}
