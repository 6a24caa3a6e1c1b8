//===- Pipeline.cpp - Fused ops in pieces, over NCCL ----------------------===//

#include "devices/cuda/Pipeline.h"

#include "commfuse-rt/Pieces.h"

namespace commfuse::runtime::cuda {
namespace {

size_t findStagingBytes(const Op &op) {
  size_t bytes = 0;
  for (const GemmShape &shape : op.gemms)
    bytes =
        std::max(bytes, op.joins() ? shape.resultBytes() : shape.lhsBytes());
  // The larger of two pieces of an odd number of rows is at most two thirds.
  return alignUp(bytes - bytes / 3, Layout::kAlignment);
}

} // namespace

size_t Pipeline::countPieces(const OpCall &call) {
  return abi::countPieces(call.scale(call.op.gemms.front()).m,
                          call.op.groupSize());
}

size_t Pipeline::spaceFor(const Op &op) {
  size_t pieces = countPieces({op, op.maxBatch, nullptr});
  return pieces == 1 ? 0
                     : findStagingBytes(op) + op.chunkBytes() * op.groupSize() +
                           pieces * Layout::kAlignment;
}

Pipeline::Pipeline(Gpu &gpu, LibraryGemms &gemms, Communicator &communicator,
                   cu::Event event, Address space, const OpCall &call)
    : gpu(gpu), gemms(gemms), communicator(communicator), event(event),
      call(call), members(call.op.groupSize()), pieces(countPieces(call)),
      rows(call.scale(call.op.gemms.front()).m / members),
      rowBytes(call.chunkBytes() / rows), staging(space),
      firstPiece(space + findStagingBytes(call.op)) {}

auto Pipeline::pieceAt(size_t index) const -> Piece {
  size_t first = index * rows / pieces, end = (index + 1) * rows / pieces;
  return {first, end - first,
          alignUp(firstPiece + first * members * rowBytes, Layout::kAlignment) +
              index * Layout::kAlignment};
}

void Pipeline::multiply(GemmShape shape, const Piece &piece,
                        const GemmOperands &operands) const {
  shape.m = piece.rows * members;
  gemms.run(shape, operands);
}

void Pipeline::spread(Address matrix, Address from, const Piece &piece,
                      size_t bytesPerRow) const {
  size_t bytes = piece.rows * bytesPerRow;
  gpu.copyRows(matrix + piece.firstRow * bytesPerRow, rows * bytesPerRow, from,
               bytes, bytes, members);
}

void Pipeline::collect(Address to, Address matrix, const Piece &piece,
                       size_t bytesPerRow) const {
  size_t bytes = piece.rows * bytesPerRow;
  gpu.copyRows(to, bytes, matrix + piece.firstRow * bytesPerRow,
               rows * bytesPerRow, bytes, members);
}

void Pipeline::run() const {
  call.op.joins() ? gatherAndMultiply() : multiplyAndScatter();
}

void Pipeline::gatherAndMultiply() const {
  auto gather = [&](const Piece &piece) {
    communicator.enqueue(call.op, piece.rows * rowBytes,
                         call.peek() + piece.firstRow * rowBytes, piece.joined,
                         gpu.aside());
  };
  gpu.order(gpu.stream(), gpu.aside(), event);
  gather(pieceAt(0));
  for (size_t index = 0; index < pieces; ++index) {
    gpu.order(gpu.aside(), gpu.stream(), event);
    // NCCL's kernel comes first, or the GEMM would take every multiprocessor.
    if (index + 1 < pieces)
      gather(pieceAt(index + 1));
    Piece piece = pieceAt(index);
    OpCall rest = call;
    rest.take();
    for (const GemmShape &shape : call.op.gemms) {
      GemmOperands operands = rest.takeGemm(piece.joined, shape);
      Address result = std::exchange(operands.result, staging);
      multiply(shape, piece, operands);
      spread(result, staging, piece, shape.resultBytes() / shape.m);
    }
    if (call.op.returnsGathered)
      spread(rest.take(), piece.joined, piece, rowBytes);
  }
}

void Pipeline::multiplyAndScatter() const {
  for (size_t index = 0; index < pieces; ++index) {
    Piece piece = pieceAt(index);
    Address result = OpCall(call).takeTerms(
        piece.joined, [&](const GemmShape &shape, GemmOperands operands) {
          collect(staging, std::exchange(operands.lhs, staging), piece,
                  shape.lhsBytes() / shape.m);
          multiply(shape, piece, operands);
        });
    gpu.order(gpu.stream(), gpu.aside(), event);
    communicator.enqueue(call.op, piece.rows * rowBytes, piece.joined,
                         result + piece.firstRow * rowBytes, gpu.aside());
  }
  gpu.order(gpu.aside(), gpu.stream(), event);
}

} // namespace commfuse::runtime::cuda
