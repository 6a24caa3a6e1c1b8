//===- CommFuseAttrs.cpp - Groups and tiles -------------------------------===//

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/BitVector.h"

using namespace mlir;
using namespace mlir::commfuse;

Attribute GroupsAttr::parse(AsmParser &parser, Type) {
  SMLoc start = parser.getCurrentLocation();
  SmallVector<int64_t> ranks;
  std::optional<int64_t> size;
  auto parseGroup = [&]() -> ParseResult {
    size_t before = ranks.size();
    if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
          return parser.parseInteger(ranks.emplace_back());
        }))
      return failure();
    int64_t members = ranks.size() - before;
    // groups_c1
    if (size && members != *size)
      return parser.emitError(start) << "groups must have one size, but there "
                                     << "are " << *size << " and " << members;
    size = members;
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseGroup))
    return {};
  return parser.getChecked<GroupsAttr>(start, parser.getContext(),
                                       ArrayRef(ranks), size.value_or(0));
}

void GroupsAttr::print(AsmPrinter &printer) const {
  printer << '[';
  llvm::interleaveComma(llvm::seq(getNumGroups()), printer, [&](int64_t index) {
    printer << '[' << getGroup(index) << ']';
  });
  printer << ']';
}

LogicalResult GroupsAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 ArrayRef<int64_t> ranks, int64_t size) {
  int64_t count = ranks.size();
  // groups_c1
  if (size < 1 || count == 0 || count % size != 0)
    return emitError() << "groups must have one size, above 0";
  // groups_c2
  if (count > abi::kMaxRanks)
    return emitError() << "a program has at most " << abi::kMaxRanks
                       << " ranks, not " << count;
  llvm::BitVector seen(count);
  for (int64_t rank : ranks) {
    if (rank < 0 || rank >= count)
      return emitError() << "groups of " << count << " ranks must hold 0 to "
                         << count - 1 << ", not " << rank;
    if (seen.test(rank))
      return emitError() << "rank " << rank << " is in the groups twice";
    seen.set(rank);
  }
  return success();
}

LogicalResult TileAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                               int64_t m, int64_t n, int64_t k, int64_t stages,
                               int64_t warpsM, int64_t warpsN, bool wgmma,
                               int64_t cluster) {
  // tile_c1
  auto isSide = [](int64_t side) {
    return side == 64 || side == 128 || side == 256;
  };
  bool isWidth = wgmma ? n % 16 == 0 && n >= 32 && n <= 256 : isSide(n);
  if (!isSide(m) || !isWidth || (k != 32 && k != 64))
    return emitError() << (wgmma ? "a wgmma tile's n must be a multiple of 16 "
                                   "from 32 to 256, its m 64 or 128"
                                 : "a tile's m and n must be 64, 128 or 256")
                       << " and its k 32 or 64, not " << m << "x" << n << "x"
                       << k;
  // tile_c2
  auto splits = [](int64_t side, int64_t warps) {
    return warps == side / 32 || warps == side / 64;
  };
  bool isSplit = wgmma ? warpsM == m / 16 && warpsN == 1
                       : splits(m, warpsM) && splits(n, warpsN);
  if (!isSplit || warpsM * warpsN > 8)
    return emitError() << "at most 8 warps must split the tile into parts of "
                       << (wgmma ? "16 whole rows" : "32 or 64 each way")
                       << ", but there are " << warpsM << "x" << warpsN;
  // tile_c3
  if (stages < 3 || stages > 8)
    return emitError() << "a tile has 3 to 8 stages, not " << stages;
  // tile_c4
  if (wgmma && k != 64)
    return emitError() << "a wgmma tile's k is 64, not " << k;
  // tile_c5
  if (cluster != 1 && !(cluster == 2 && wgmma))
    return emitError() << "a cluster has 1 block, or 2 with wgmma, not "
                       << cluster;
  return success();
}

static constexpr int64_t kBarrierBytes = 192;

static int64_t getStagingBytes(TileAttr tile, int64_t passes) {
  // A row is padded by one fragment: 8 results of up to 4 bytes. Where room is
  // short, f32 results make do with narrower parts.
  int64_t padding = passes == 1 ? 32 : 16;
  return tile.getM() *
         (tile.getN() / passes * TileAttr::kElementBytes + padding);
}

int64_t TileAttr::countStagingPasses() const {
  constexpr int64_t kHopperSharedBytes = 227 << 10;
  bool fits = getStages() * getStageBytes() + ::getStagingBytes(*this, 1) +
                  kBarrierBytes + kQueueBytes <=
              kHopperSharedBytes;
  return fits || getN() % 32 != 0 ? 1 : 2;
}

int64_t TileAttr::getStagingBytes() const {
  return ::getStagingBytes(*this, countStagingPasses());
}

int64_t TileAttr::getSharedBytes() const {
  // The mma.sync kernel stages its results where the operands were.
  return getStages() * getStageBytes() +
         (getWgmma() ? getStagingBytes() + kBarrierBytes : 0) + kQueueBytes;
}

bool TileAttr::canLoad(ProductAttr product) const {
  // Unless it is transposed, a weight comes in boxes of 64 columns.
  return product.suitsTma() && (product.getTransposed() || getN() % 64 == 0);
}

int64_t TileAttr::countTileRows(GemmKind kind, int64_t members,
                                int64_t m) const {
  int64_t parts = tilesEachMember(kind) ? members : 1;
  return llvm::alignTo(parts * llvm::divideCeil(m / parts, getM()),
                       getCluster());
}
