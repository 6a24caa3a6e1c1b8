//===- Pipeline.h - Fused ops in pieces, over NCCL --------------*- C++ -*-===//
//
// Without peer memory, a fused op is cut by rows into pieces. NCCL gathers or
// reduces one on the second stream while cuBLASLt multiplies another. Each
// piece is a whole collective, so NCCL still chooses its route: messages
// between pairs would cross the network once for each rank on a node.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_PIPELINE_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_PIPELINE_H

#include "transports/nccl/Communicator.h"
#include "devices/cuda/LibraryGemms.h"

namespace commfuse::runtime::cuda {

/// One call of a fused op.
class Pipeline {
public:
  static size_t countPieces(const OpCall &call);
  /// The device memory that any call of `op` works in.
  static size_t spaceFor(const Op &op);

  Pipeline(Gpu &gpu, LibraryGemms &gemms, Communicator &communicator,
           cu::Event event, Address space, const OpCall &call);

  void run() const;

private:
  /// The same rows of every member's chunk, one member after another.
  struct Piece {
    size_t firstRow, rows;
    Address joined;
  };

  Piece pieceAt(size_t index) const;
  void multiply(GemmShape shape, const Piece &piece,
                const GemmOperands &operands) const;
  /// These two copy between the rows of a piece and their place in a matrix.
  void spread(Address matrix, Address from, const Piece &piece,
              size_t bytesPerRow) const;
  void collect(Address to, Address matrix, const Piece &piece,
               size_t bytesPerRow) const;
  void gatherAndMultiply() const;
  void multiplyAndScatter() const;

  Gpu &gpu;
  LibraryGemms &gemms;
  Communicator &communicator;
  cu::Event event;
  const OpCall &call;
  size_t members, pieces;
  /// Of a chunk.
  size_t rows, rowBytes;
  /// Holds a piece's product before it is spread, or its lhs once collected.
  Address staging;
  Address firstPiece;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_PIPELINE_H
