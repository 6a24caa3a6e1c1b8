//===- Tile.h - The tile dialect --------------------------------*- C++ -*-===//

#ifndef COMMFUSE_DIALECT_TILE_H
#define COMMFUSE_DIALECT_TILE_H

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include "commfuse/Dialect/Tile/TileDialect.h.inc"
#include "commfuse/Dialect/Tile/TileEnums.h.inc"

#define GET_OP_CLASSES
#include "commfuse/Dialect/Tile/TileOps.h.inc"

#endif // COMMFUSE_DIALECT_TILE_H
