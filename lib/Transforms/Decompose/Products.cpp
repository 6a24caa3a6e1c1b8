//===- Products.cpp - The GEMMs of an alternative -------------------------===//

#include "Products.h"

using namespace mlir;
using namespace mlir::commfuse;

Products::Products(ScheduleBuilder &b, const Fusion &fusion)
    : b(b), fusion(fusion) {
  size_t next = 0;
  auto take = [&] { return b.buffer(next++); };
  bool sums = fusion.kind == GemmKind::GemmReduceScatter;
  for (ProductAttr shape : fusion.products) {
    all.push_back({shape, sums || all.empty() ? take() : getInput(), take(),
                   shape.getBias() ? take() : Value()});
    if (shape.getPaired())
      all.push_back({.shape = shape,
                     .lhs = getInput(),
                     .weight = take(),
                     .isPartner = true});
  }
  for (Product &product : all)
    while (std::ssize(product.epilogueOperands) <
           product.shape.getEpilogueOperands())
      product.epilogueOperands.push_back(take());
  for (Product &product : all)
    if (!product.isPartner)
      product.result = sums && getResult() ? getResult() : take();
  if (fusion.returnsGathered)
    gathered = take();
}

Products::Rows Products::getRowsOf(Size first, int64_t members) {
  int64_t each = fusion.getRows() / b.members;
  return {first * b.extent(each), b.extent(members * each), members * each,
          members == b.members ? 0 : members * each / b.maxBatch};
}

int64_t Products::findAlignment(const Product &product, Rows rows) {
  return llvm::MinAlign(rows.unit * product.getLhsRowBytes() |
                            rows.unit * product.getResultRowBytes(),
                        abi::kTensorAlignment);
}

Value Products::getTarget(Product &product) {
  if (!product.shape.getEpilogue())
    return product.result;
  if (!product.unfinished)
    product.unfinished =
        b.temporary(product.shape.getM() * product.getResultRowBytes());
  return product.unfinished;
}

void Products::multiply(const Product &product, Value lhs, Value result,
                        Size rows, int64_t mostRows, int64_t alignment) {
  bool accumulates =
      fusion.kind == GemmKind::GemmReduceScatter && &product != all.begin();
  auto gemm =
      b.step<sched::GemmOp>(rows, lhs, product.weight, result, product.bias,
                            product.shape.withRows(mostRows), accumulates);
  if (alignment != abi::kTensorAlignment)
    gemm.setAlignment(alignment);
  if (margin != 0)
    gemm.setMargin(margin);
}

void Products::multiplyEach(Value lhs, Rows rows) {
  for (Product &product : all) {
    Value target = getTarget(product);
    multiply(product, lhs,
             b.offset(target, rows.first * product.getResultRowBytes()),
             rows.count, rows.most, findAlignment(product, rows));
  }
}

void Products::sumTerms(Value sum, Rows rows) {
  for (const Product &term : all)
    multiply(term, b.offset(term.lhs, rows.first * term.getLhsRowBytes()), sum,
             rows.count, rows.most, findAlignment(term, rows));
}

void Products::applyEpilogues() {
  for (auto [index, product] : llvm::enumerate(all)) {
    if (!product.shape.getEpilogue() || product.isPartner)
      continue;
    b.step<sched::EpilogueKernelOp>(product.unfinished, product.result,
                                    product.shape.getPaired()
                                        ? ValueRange(all[index + 1].unfinished)
                                        : ValueRange(product.epilogueOperands),
                                    product.shape);
  }
}

void Products::multiplyInKernel(Value channel, TileAttr tile) {
  bool sums = fusion.kind == GemmKind::GemmReduceScatter;
  SmallVector<Value> buffers;
  for (auto [index, product] : llvm::enumerate(all)) {
    if (product.isPartner)
      continue;
    if (sums || buffers.empty())
      buffers.push_back(product.lhs);
    buffers.push_back(product.weight);
    if (product.bias)
      buffers.push_back(product.bias);
    if (product.shape.getPaired())
      buffers.push_back(all[index + 1].weight);
    if (!sums || (index == 0 && tile.sumsInKernel(fusion)))
      buffers.push_back(product.result);
  }
  for (const Product &product : all)
    buffers.append(product.epilogueOperands);
  if (int64_t splits = tile.countSplits(fusion); splits > 1)
    buffers.push_back(b.temporary(splits * tile.countTiles(fusion) *
                                  tile.getM() * tile.getN() * sizeof(float)));
  b.step<sched::GemmKernelOp>(
      channel, buffers, fusion.kind,
      b.getArrayAttr(llvm::to_vector_of<Attribute>(fusion.products)), tile,
      fusion.returnsGathered,
      tile.sumsInKernel(fusion) ? b.getAttr<ReductionAttr>(fusion.reduction)
                                : nullptr);
}
