//===- TileDialect.cpp - Registration and verifiers -----------------------===//

#include "commfuse/Dialect/Tile.h"

using namespace mlir;
using namespace mlir::commfuse::tile;

#include "commfuse/Dialect/Tile/TileDialect.cpp.inc"
#include "commfuse/Dialect/Tile/TileEnums.cpp.inc"

#define GET_OP_CLASSES
#include "commfuse/Dialect/Tile/TileOps.cpp.inc"

void TileDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "commfuse/Dialect/Tile/TileOps.cpp.inc"
      >();
}

static bool yields(Block *body, TypeRange types) {
  auto yield = dyn_cast<YieldOp>(body->getTerminator());
  return yield && llvm::equal(yield.getOperandTypes(), types);
}

LogicalResult AwaitOp::verifyRegions() {
  // tile_await_c1
  Builder builder(*this);
  SmallVector<Type> types = {builder.getI1Type(), builder.getI32Type(),
                             builder.getI1Type()};
  llvm::append_range(types, getValues().getTypes());
  return yields(getBody(), types) ? success()
                                  : emitOpError("must yield ") << types;
}

LogicalResult BarrierOp::verify() {
  // tile_barrier_c1
  if (getNumber() >= 16 || getThreads() == 0 || getThreads() % 32 != 0)
    return emitOpError("needs a barrier below 16, and whole warps");
  // tile_barrier_c2
  if (static_cast<bool>(getCondition()) != static_cast<bool>(getResult()))
    return emitOpError("has a result if, and only if, it has a condition");
  return success();
}

LogicalResult LoopOp::verifyRegions() {
  // tile_loop_c1
  if (!llvm::equal(getBody()->getArgumentTypes(),
                   TypeRange(getCount().getType())) ||
      !yields(getBody(), {}))
    return emitOpError("must take a tile's number, and yield nothing");
  // tile_loop_c2
  if (getCluster() != 1 && !getSpecialized())
    return emitOpError("needs specialized warps for a cluster");
  return success();
}

LogicalResult EpilogueOp::verifyRegions() {
  // tile_epilogue_c1
  auto yield = dyn_cast<YieldOp>(getBody()->getTerminator());
  if (getBody()->args_empty() || !yield || yield.getNumOperands() != 1)
    return emitOpError("must take the product, and yield one value");
  return success();
}

LogicalResult ApplyOp::verifySymbolUses(SymbolTableCollection &symbols) {
  // tile_apply_c1
  auto epilogue =
      symbols.lookupNearestSymbolFrom<EpilogueOp>(*this, getEpilogueAttr());
  if (!epilogue ||
      !llvm::equal(epilogue.getBody()->getArgumentTypes(),
                   getValues().getTypes()) ||
      !yields(epilogue.getBody(), getType()))
    return emitOpError("needs an epilogue of its own types");
  return success();
}
