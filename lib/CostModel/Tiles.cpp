//===- Tiles.cpp - The generated kernels that a target can run ------------===//

#include "commfuse/CostModel/Tiles.h"
#include "commfuse/Target/Chips.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;

std::string mlir::commfuse::explainUnusableTile(const TargetProfile &profile,
                                                ArrayRef<ProductAttr> products,
                                                TileAttr tile) {
  if (const Chip &chip = getChip(tile);
      profile.isGpu() ? !chip.runsOn(profile.arch) : tile.getWgmma())
    return llvm::formatv("{0} needs sm_{1}, and {2} is {3}",
                         tile.getWgmma() ? "wgmma" : "mma.sync",
                         chip.capability, profile.name, profile.arch);
  if (tile.getWgmma() &&
      !llvm::all_of(products, std::mem_fn(&ProductAttr::suitsTma)))
    return "TMA needs the operands' rows to be multiples of 16 bytes";
  if (tile.getWgmma() && !llvm::all_of(products, [&](ProductAttr product) {
        return tile.canLoad(product);
      }))
    return "a weight that is not transposed needs a tile whose n is a multiple "
           "of 64";
  if (tile.getSharedBytes() > profile.sharedMemoryBytes)
    return llvm::formatv("the tile needs more than the {0} bytes of shared "
                         "memory on {1}",
                         profile.sharedMemoryBytes, profile.name);
  return "";
}

SmallVector<TileAttr> mlir::commfuse::getTiles(MLIRContext *context,
                                               const TargetProfile &profile,
                                               ArrayRef<ProductAttr> products) {
  SmallVector<TileAttr> tiles;
  for (const Chip *chip : llvm::reverse(kChips))
    if (chip->listTiles)
      tiles.append(chip->listTiles(context, products));
  llvm::erase_if(tiles, [&](TileAttr tile) {
    return !explainUnusableTile(profile, products, tile).empty();
  });
  return tiles;
}
