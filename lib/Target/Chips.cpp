//===- Chips.cpp - What each family of GPUs can run -----------------------===//

#include "commfuse/Target/Chips.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace mlir::commfuse;

bool Chip::runsOn(StringRef arch) const {
  int number = 0;
  if (!arch.consume_front("sm_") || arch.consumeInteger(10, number))
    return false;
  return isExclusive ? number == capability : number >= capability;
}

static size_t findPlace(gpu::GPUModuleOp kernels) {
  if (ArrayAttr targets = kernels.getTargetsAttr())
    if (auto target = dyn_cast<NVVM::NVVMTargetAttr>(targets[0]))
      for (auto [place, chip] : llvm::enumerate(kChips))
        if (chip->name == target.getChip())
          return place;
  return 0;
}

const Chip &mlir::commfuse::getChip(gpu::GPUModuleOp kernels) {
  return *kChips[findPlace(kernels)];
}

void mlir::commfuse::requireChip(gpu::GPUModuleOp kernels, const Chip &chip) {
  if (!llvm::is_contained(ArrayRef(kChips).drop_front(findPlace(kernels)),
                          &chip))
    return;
  constexpr int kOptimizationLevel = 3;
  kernels.setTargetsAttr(ArrayAttr::get(
      kernels.getContext(),
      NVVM::NVVMTargetAttr::get(kernels.getContext(), kOptimizationLevel,
                                "nvptx64-nvidia-cuda", chip.name,
                                chip.features)));
}

gpu::GPUModuleOp mlir::commfuse::getOrCreateKernelModule(ModuleOp module) {
  auto existing = module.getOps<gpu::GPUModuleOp>();
  if (!existing.empty())
    return *existing.begin();
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  auto kernels = gpu::GPUModuleOp::create(builder, module.getLoc(), "kernels");
  // Renames the module if a function has its name.
  kernels->remove();
  SymbolTable(module).insert(kernels);
  requireChip(kernels, *kChips[0]);
  return kernels;
}
