//===- WgmmaGemm.cpp - The GEMM kernel for sm_90a -------------------------===//
//
// Each block stays for all of its tiles, and its warps have three jobs:
//
//   1 loads     waits for peers' rows, and fills a ring of stages through TMA
//   4 or 8      multiply from the ring with wgmma, and stage the results
//   3 store     wait for room at the owner, and move the staged results there
//
// So the next tile is loaded and multiplied while the last is being stored, and
// the warps that multiply never touch global memory or a link.
//
//===----------------------------------------------------------------------===//

#include "AsyncProxy.h"
#include "Conversion/SchedToTile/Epilogue.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

static constexpr int64_t kStoringThreads = kWarpgroupSize - kWarpSize;
/// With two warpgroups that multiply, these add up to a block's registers.
static constexpr int64_t kMovingRegisters = 72, kMathRegisters = 216;
static_assert(kMovingRegisters + 2 * kMathRegisters ==
              3 * abi::kWgmmaRegisters);

/// The lhs, then the data area if it gathers, then each weight. Each further
/// term of a sum adds its lhs and its weight.
static SmallVector<Attribute> describeTensorMaps(const GemmSpec &spec) {
  TileAttr tile = spec.tile;
  Builder builder(tile.getContext());
  SmallVector<Attribute> maps;
  auto add = [&](StringRef source, int64_t gemm, std::array<int64_t, 3> shape,
                 int64_t boxRows) {
    maps.push_back(builder.getAttr<TensorMapAttr>(
        builder.getStringAttr(source), gemm, shape[0], shape[1], shape[2],
        boxRows, kSwizzleElements, source != "weight" && spec.maxBatch > 1));
  };
  bool gathers = spec.kind == GemmKind::AllGatherGemm;
  int64_t k = spec.getK(), rows = spec.getM() / (gathers ? spec.members : 1);
  add("lhs", 0, {1, rows, k}, tile.getM());
  if (gathers)
    add("gathered", 0, {spec.members, rows, k}, tile.getM());
  auto addWeight = [&](int64_t gemm, ProductAttr product, int64_t k) {
    if (product.getTransposed())
      add("weight", gemm, {1, product.getN(), k},
          tile.getN() / tile.getCluster());
    else
      add("weight", gemm, {1, k, product.getN()},
          tile.getK() / tile.getCluster());
  };
  for (auto [gemm, product] : llvm::enumerate(spec.products))
    addWeight(gemm, product, k);
  for (auto [index, k] : llvm::enumerate(spec.furtherKs)) {
    add("lhs", index + 1, {1, rows, k}, tile.getM());
    addWeight(index + 1, spec.products.front(), k);
  }
  return maps;
}

namespace {
/// One thread's place in a ring of buffers, each with a barrier that says it is
/// full and one that says it is empty.
class Ring {
public:
  Ring(KernelBuilder &b, Ptr barriers, int64_t size)
      : b(b), barriers(barriers), size(size), slot(b, b.i32(0)),
        lap(b, b.i32(0)) {}

  int64_t getBarrierBytes() const { return 2 * size * MBarrier::kBytes; }
  Int getSlot() { return slot.get(); }
  MBarrier full(Int at) { return {b, barriers + at * MBarrier::kBytes}; }
  MBarrier empty(Int at) { return full(at + size); }

  void initialize(int64_t fillers, int64_t emptiers) {
    for (int64_t at : llvm::seq(size)) {
      full(b.i32(at)).initialize(fillers);
      empty(b.i32(at)).initialize(emptiers);
    }
  }

  void awaitFull() { full(slot.get()).wait(lap.get()); }
  void awaitEmpty() { empty(slot.get()).wait(lap.get() ^ 1); }

  void advance() {
    Int next = slot.get() + 1;
    Int wraps = next.equals(size);
    slot.set(wraps.select(b.i32(0), next));
    lap.set(wraps.select(lap.get() ^ 1, lap.get()));
  }

private:
  KernelBuilder &b;
  Ptr barriers;
  int64_t size;
  /// `lap` is the parity of the barriers' phase.
  Variable slot, lap;
};

class WgmmaKernel {
public:
  WgmmaKernel(KernelBuilder &b, const GemmSpec &spec)
      : b(b), spec(spec), shape(spec.tile), cluster(shape.getCluster()),
        firstWeightMap(spec.kind == GemmKind::AllGatherGemm ? 2 : 1),
        traffic(GemmTraffic::create(b, spec)),
        stagingArea(b.sharedMemory() +
                    shape.getStages() * shape.getStageBytes()),
        stages(b, stagingArea + shape.getStagingBytes(), shape.getStages()),
        staged(b,
               stagingArea +
                   (shape.getStagingBytes() + stages.getBarrierBytes()),
               1) {}

  void emit() {
    int64_t mathThreads = shape.getMathThreads();
    publishBarriers(b, cluster, [&] {
      stages.initialize(1, mathThreads / kWarpSize * cluster);
      staged.initialize(mathThreads, kStoringThreads);
      traffic->clearQueue();
    });

    Int warp = b.uniformWarp();
    auto move = [&] {
      setRegisters(kMovingRegisters, NVVM::SetMaxRegisterAction::decrease);
      b.emitIf(
          warp.equals(0),
          [&] { b.asTeam({0, kWarpSize, 1}, [&] { loadTiles(); }); },
          [&] {
            b.asTeam({kWarpSize, kStoringThreads, 2}, [&] { storeTiles(); });
          });
    };
    auto multiply = [&] {
      setRegisters(kMathRegisters, NVVM::SetMaxRegisterAction::increase);
      Int mathWarp = warp - kWarpgroupSize / kWarpSize;
      traffic->forEachTile({}, [&](const Tile &tile) {
        stageResults(tile, mathWarp, multiplyTile(tile, mathWarp));
      });
    };
    b.emitIf(warp < kWarpgroupSize / kWarpSize, move, multiply);
  }

private:
  void setRegisters(int64_t count, NVVM::SetMaxRegisterAction action) {
    // In a smaller block every thread has all that it can address.
    if (shape.getMathThreads() > kWarpgroupSize)
      NVVM::SetMaxRegisterOp::create(b, count, action);
  }

  Ptr getLhs(Int stage) {
    return b.sharedMemory() + stage * shape.getStageBytes();
  }
  Ptr getWeight(Int stage) {
    return getLhs(stage) + shape.getM() * kSwizzleBytes;
  }

  void loadTiles() {
    Int isLeader = b.wrap(NVVM::ElectSyncOp::create(b, b.getI1Type(), Value()));
    traffic->forEachTile(isLeader, [&](const Tile &tile) {
      Int isReadable = traffic->awaitReadable(tile);
      b.emitIf(isLeader, [&] { loadTile(tile, isReadable); });
    });
    if (cluster == 1)
      return;
    // The other block's last arrivals need this one to be there still.
    b.emitIf(isLeader, [&] {
      b.emitFor(b.i32(0), b.i32(shape.getStages()), b.i32(1), [&](Int) {
        stages.awaitEmpty();
        stages.advance();
      });
    });
  }

  void loadTile(const Tile &tile, Int isReadable) {
    LhsPlace place = traffic->getLhsPlace(tile);
    Value map = b.tensorMap(0);
    if (spec.kind == GemmKind::AllGatherGemm) {
      map = LLVM::SelectOp::create(b, Value(place.isGathered), b.tensorMap(1),
                                   map);
      fenceBeforeTma(b);
    }
    // If a wait gave up, zeros from out of bounds keep the ring turning.
    Int matrix = isReadable.select(place.matrix, spec.members);

    for (size_t term : llvm::seq(spec.countTerms())) {
      Value lhs = term == 0 ? map : b.tensorMap(2 * term);
      Value weight = b.tensorMap(firstWeightMap + tile.gemm + 2 * term);
      b.emitFor(b.i32(0), b.i32(spec.countSlices(term)), b.i32(1),
                [&](Int slice) {
                  stages.awaitEmpty();
                  Int stage = stages.getSlot(), k = slice * shape.getK();
                  stages.full(stage).arriveAndExpect(shape.getStageBytes());
                  loadBox(b, lhs, matrix, place.row, k, getLhs(stage),
                          stages.full(stage), 1);
                  loadWeight(tile, weight, stage, k);
                  stages.advance();
                });
    }
  }

  /// Each block of the cluster loads some of each box's rows for all.
  void loadWeight(const Tile &tile, Value map, Int stage, Int k) {
    bool transposed = tile.product.getTransposed();
    Int skipped = b.block() % cluster *
                  ((transposed ? shape.getN() : shape.getK()) / cluster);
    for (int64_t left = 0; left < shape.getN();
         left += transposed ? shape.getN() : kSwizzleElements) {
      Int column = tile.column + left;
      loadBox(b, map, b.i32(0), (transposed ? column : k) + skipped,
              transposed ? k : column,
              getWeight(stage) + (skipped + left) * kSwizzleBytes,
              stages.full(stage), cluster);
    }
  }

  /// One slice is always in flight, so its stage goes back during the next.
  SmallVector<Value> multiplyTile(const Tile &tile, Int warp) {
    Int top = warp / (kWarpgroupSize / kWarpSize) * kWgmmaRows;
    auto multiplySlice = [&](Int slice,
                             ValueRange carried) -> KernelBuilder::Carried {
      stages.awaitFull();
      Int stage = stages.getSlot();
      auto lhs = SharedMatrix::alongK(b, getLhs(stage) + top * kSwizzleBytes);
      auto weight =
          tile.product.getTransposed()
              ? SharedMatrix::alongK(b, getWeight(stage))
              : SharedMatrix::alongN(b, getWeight(stage), shape.getK());
      Value accumulators = startWgmmas(b, carried[0], lhs, weight, shape.getK(),
                                       tile.product.getInputType());
      NVVM::WgmmaWaitGroupSyncOp::create(b, 1);
      handBack(b.wrap(carried[1]), slice.differs(0));
      stages.advance();
      return {accumulators, stage};
    };
    Value zeros = createZeroAccumulators(b, shape.getN());
    int64_t slices = 0;
    for (size_t term : llvm::seq(spec.countTerms()))
      slices += spec.countSlices(term);
    KernelBuilder::Carried last =
        b.emitFor(b.i32(0), b.i32(slices), b.i32(1), {zeros, Value(b.i32(0))},
                  multiplySlice);
    SmallVector<Value> accumulators = finishWgmmas(b, last[0]);
    handBack(b.wrap(last[1]), b.i1(true));
    return accumulators;
  }

  /// A lane tells each block that writes the stage.
  void handBack(Int stage, Int condition) {
    b.emitIf(condition & (b.lane() < cluster), [&] {
      if (cluster == 1)
        stages.empty(stage).arrive();
      else
        stages.empty(stage).arriveAt(b.lane());
    });
  }

  /// The widest equal parts of a tile that the staging area holds.
  int64_t getStagedColumns(const Tile &tile) const {
    int64_t columns = shape.getN();
    while (shape.getN() % columns != 0 ||
           shape.getM() * Staging(b, tile, columns).getPitch() >
               shape.getStagingBytes())
      columns -= kFragmentColumns;
    return columns;
  }

  void stageResults(const Tile &tile, Int warp, ValueRange accumulators) {
    int64_t columns = getStagedColumns(tile);
    for (int64_t left = 0; left < shape.getN(); left += columns) {
      staged.awaitEmpty();
      Staging staging(b, tile, columns);
      Int row = warp * kFragmentRows;
      staging.put(
          stagingArea + row * staging.getPitch(), tile.column + left,
          accumulators.drop_front(left / kFragmentColumns * kFragmentValues));
      staged.full(staged.getSlot()).arrive();
      staged.advance();
    }
  }

  void storeTiles() {
    traffic->forEachTile({}, [&](const Tile &tile) {
      Int isWanted = traffic->awaitWritable(tile) & (tile.row < tile.rowLimit);
      int64_t columns = getStagedColumns(tile);
      b.emitFor(b.i32(0), b.i32(shape.getN()), b.i32(columns), [&](Int left) {
        staged.awaitFull();
        b.emitIf(isWanted, [&] {
          Staging(b, tile, columns)
              .store(*traffic, stagingArea, shape.getM(), tile.row,
                     tile.column + left, b.thread(), kStoringThreads);
        });
        staged.empty(staged.getSlot()).arrive();
        staged.advance();
      });
      if (spec.kind == GemmKind::GemmReduceScatter)
        b.emitIf(isWanted, [&] {
          b.syncTeam();
          traffic->noteWritten(tile);
        });
    });
    // The last results were staged after the last load had landed.
    traffic->finish();
  }

  KernelBuilder &b;
  const GemmSpec &spec;
  TileAttr shape;
  int64_t cluster;
  size_t firstWeightMap;
  std::unique_ptr<GemmTraffic> traffic;
  Ptr stagingArea;
  Ring stages, staged;
};
} // namespace

KernelAttr kernel::generateWgmmaGemm(const Destination &to,
                                     const GemmSpec &spec) {
  requireChip(to.module, getChip(spec.tile));
  SmallVector<Attribute> maps = describeTensorMaps(spec);
  KernelBuilder b(to.module, to.loc, to.name, spec.getParameterBytes(),
                  spec.tile.getThreads(), maps.size(), spec.tile.getCluster());
  WgmmaKernel(b, spec).emit();
  return spec.describeLaunch(to.name, b.getArrayAttr(maps));
}
