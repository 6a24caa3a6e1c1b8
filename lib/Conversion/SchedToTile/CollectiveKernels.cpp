//===- CollectiveKernels.cpp - Kernels that move whole chunks -------------===//

#include "Channel.h"
#include "Kernels.h"
#include "Reduce.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::CollectiveParameters;
using ::commfuse::abi::CollectParameters;
using ::commfuse::abi::PeerFlags;
using ::commfuse::abi::WaitParameters;

/// One block, with a thread for each member. `moreBytes` of parameters follow
/// the common ones.
static KernelAttr
generateFlagKernel(const Destination &to, int64_t members, size_t moreBytes,
                   function_ref<void(KernelBuilder &, Channel &)> body) {
  int64_t threads = llvm::alignTo(members, kWarpSize);
  KernelBuilder b(to.module, to.loc, to.name,
                  sizeof(CollectiveParameters) + moreBytes, threads);
  Channel channel(b, b.pointerParameter(offsetof(CollectiveParameters, view)),
                  b.parameter(offsetof(CollectiveParameters, op)), members);
  body(b, channel);
  return KernelAttr::get(to.name, 1, threads);
}

KernelAttr kernel::generateAcquire(const Destination &to, int64_t members) {
  return generateFlagKernel(
      to, members, 0, [&](KernelBuilder &b, Channel &channel) {
        channel.announce(b.parameter(offsetof(CollectiveParameters, batch)));
        channel.awaitReleases(b.i32(0), b.i32(members - 1));
        channel.writeStamp();
      });
}

KernelAttr kernel::generateWait(const Destination &to, int64_t members) {
  return generateFlagKernel(
      to, members, sizeof(WaitParameters),
      [](KernelBuilder &b, Channel &channel) {
        constexpr size_t kStart = sizeof(CollectiveParameters);
        Int first =
            b.parameter(kStart + offsetof(WaitParameters, first)).narrow();
        Int last =
            b.parameter(kStart + offsetof(WaitParameters, last)).narrow();
        channel.awaitArrivals(first, last);
      });
}

KernelAttr kernel::generateRelease(const Destination &to, int64_t members) {
  return generateFlagKernel(
      to, members, 0, [](KernelBuilder &b, Channel &channel) {
        channel.announce(b.parameter(offsetof(CollectiveParameters, batch)));
        channel.finishEpoch();
      });
}

namespace {
/// Moves the members' chunks in pieces as wide as their layouts allow.
class Chunks {
public:
  Chunks(KernelBuilder &b, const ChunkSpec &spec, size_t batchParameter)
      : b(b), spec(spec), batch(b.batch(batchParameter, spec.maxBatch)),
        elementBytes(getElementBytes(spec.chunk.getElementType())),
        fewestBytes(getSizeInBytes(spec.chunk) / spec.maxBatch),
        bytes(batch * fewestBytes),
        width(getWidestAccess(fewestBytes | getFewestBytes(spec.inputRun) |
                              getFewestBytes(spec.resultRun))),
        piece(spec.reduction ? VectorType::get({width / elementBytes},
                                               spec.chunk.getElementType())
                             : b.getTransferType(width)) {}

  void forEachOffset(function_ref<void(Int)> body) {
    b.forEachInGrid(bytes / width, [&](Int index) { body(index * width); });
  }

  /// Byte `offset` of `member`'s chunk, within a tensor that has such runs.
  Int locate(RunAttr run, Int member, Int offset) {
    if (!run)
      return member.wide() * bytes + offset;
    Int length = (run.getVaries() ? batch : b.i64(1)) * getFewestBytes(run);
    return (offset / length * spec.members + member.wide()) * length +
           offset % length;
  }

  Value load(Ptr from) { return b.load(piece, from); }

  /// Joins or reduces the members' pieces at `offset`.
  void collect(Ptr result, Int offset, function_ref<Ptr(Int)> getChunk) {
    auto loadTerm = [&](int64_t member) {
      return load(getChunk(b.i32(member)) + offset);
    };
    if (spec.reduction)
      return b.store(reduce(b, *spec.reduction, spec.members, loadTerm),
                     result + offset);
    movePieces(loadTerm, [&](int64_t member) {
      return result + locate(spec.resultRun, b.i32(member), offset);
    });
  }

  /// One for each member, with several loads in flight.
  void movePieces(function_ref<Value(int64_t)> loadPiece,
                  function_ref<Ptr(int64_t)> getPlace) {
    constexpr int64_t kAtOnce = 8;
    for (int64_t first = 0; first < spec.members; first += kAtOnce) {
      auto pieces = llvm::map_to_vector(
          llvm::seq(first, std::min(first + kAtOnce, spec.members)), loadPiece);
      for (auto [index, value] : llvm::enumerate(pieces))
        b.store(value, getPlace(first + index));
    }
  }

  int64_t countMostPieces() const { return getSizeInBytes(spec.chunk) / width; }

private:
  int64_t getFewestBytes(RunAttr run) const {
    return run ? run.getElements() * elementBytes /
                     (run.getVaries() ? spec.maxBatch : 1)
               : 0;
  }

  KernelBuilder &b;
  const ChunkSpec &spec;
  Int batch;
  int64_t elementBytes, fewestBytes;
  Int bytes;
  int64_t width;
  Type piece;
};
} // namespace

KernelAttr kernel::generateCollect(const Destination &to,
                                   const ChunkSpec &spec) {
  constexpr int64_t kThreads = 256, kMostBlocks = 1024;
  KernelBuilder b(to.module, to.loc, to.name, sizeof(CollectParameters),
                  kThreads);
  Channel channel(b, b.pointerParameter(offsetof(CollectParameters, view)),
                  b.parameter(offsetof(CollectParameters, op)), spec.members);
  channel.announce(b.parameter(offsetof(CollectParameters, batch)));
  Chunks chunks(b, spec, offsetof(CollectParameters, batch));
  Ptr own = b.pointerParameter(offsetof(CollectParameters, own));
  Ptr result = b.pointerParameter(offsetof(CollectParameters, result));
  Ptr area = channel.getData(channel.getIndex());

  Int gaveUp = channel.awaitArrivals(b.i32(0), b.i32(spec.members - 1));
  b.emitIf(!b.syncTeamAny(gaveUp), [&] {
    chunks.forEachOffset([&](Int offset) {
      chunks.collect(result, offset, [&](Int member) {
        return b.select(member.equals(channel.getIndex()), own,
                        area + chunks.locate({}, member, b.i64(0)));
      });
    });
  });
  channel.finishEpoch();

  int64_t blocks = llvm::divideCeil(chunks.countMostPieces(), kThreads);
  return KernelAttr::get(to.name, std::min(blocks, kMostBlocks), kThreads);
}

KernelAttr kernel::generateExchange(const Destination &to,
                                    const ChunkSpec &spec) {
  constexpr int64_t kThreads = 512;
  constexpr size_t kInput = sizeof(CollectiveParameters),
                   kResult = kInput + sizeof(uint64_t);
  KernelBuilder b(to.module, to.loc, to.name, kResult + sizeof(uint64_t),
                  kThreads);
  Channel channel(b, b.pointerParameter(offsetof(CollectiveParameters, view)),
                  b.parameter(offsetof(CollectiveParameters, op)),
                  spec.members);
  channel.announce(b.parameter(offsetof(CollectiveParameters, batch)));
  Chunks chunks(b, spec, offsetof(CollectiveParameters, batch));
  Ptr input = b.pointerParameter(kInput),
      area = channel.getData(channel.getIndex());

  auto send = [&](Int offset) {
    Value common = spec.kind == CollectiveKind::AllGather
                       ? chunks.load(input + offset)
                       : Value();
    chunks.movePieces(
        [&](int64_t step) {
          return common ? common
                        : chunks.load(input +
                                      chunks.locate(spec.inputRun,
                                                    channel.getMemberAt(step),
                                                    offset));
        },
        [&](int64_t step) {
          return channel.getData(channel.getMemberAt(step)) +
                 chunks.locate({}, channel.getIndex(), offset);
        });
  };
  auto collect = [&](Int offset) {
    chunks.collect(b.pointerParameter(kResult), offset, [&](Int member) {
      return area + chunks.locate({}, member, b.i64(0));
    });
  };
  channel.whenAllReleased([&] {
    chunks.forEachOffset(send);
    channel.afterBarrier(offsetof(PeerFlags, arrived),
                         [&] { chunks.forEachOffset(collect); });
  });
  channel.finishEpoch();
  return KernelAttr::get(
      to.name,
      countCollectiveBlocks(Algorithm::OneShot, getSizeInBytes(spec.chunk)),
      kThreads);
}
