//===- Manifest.h - What a program says about itself ------------*- C++ -*-===//
//
// The parsed form of the JSON text that docs/program-format.md defines.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_CORE_MANIFEST_H
#define COMMFUSE_RUNTIME_CORE_MANIFEST_H

#include "core/GemmShape.h"
#include "core/Tables.h"
#include "core/VaryingType.h"

#include <array>
#include <map>
#include <optional>

namespace commfuse::runtime {

using Group = std::vector<int>;
using Groups = std::vector<Group>;

/// One rank's place in a list of groups.
struct Membership {
  Membership(const Groups &groups, int rank);

  int size() const { return members.size(); }
  /// Such as "rank 0 or rank 2".
  std::string describeOthers() const;

  Group members;
  int groupIndex = 0;
  int index = 0;
};

struct TensorMapSpec {
  enum class Source { Lhs, Gathered, Weight };

  Source source;
  /// Whose weight it is.
  size_t gemm;
  size_t matrices, rows, columns;
  uint32_t boxRows, boxColumns;
  bool rowsVary;
};

struct KernelSpec {
  std::string name;
  std::array<unsigned, 3> grid, block;
  unsigned sharedBytes;
  /// In blocks.
  unsigned cluster = 1;
  std::vector<TensorMapSpec> tensorMaps;
};

enum class OpKind {
  Gemm,
  AllGather,
  AllToAll,
  ReduceScatter,
  AllReduce,
  AllGatherGemm,
  GemmReduceScatter,
  Copy,
  Kernel,
  Wait,
  AllToAllV,
  EmbeddingLookup,
  EmbeddingIndex,
  EmbeddingUpdate
};

enum class Algorithm { Library, Push, OneShot, TwoShot, Multimem };

/// The members' chunks are cut into runs, which take turns in a tensor.
struct Run {
  /// Zero if each chunk is one run.
  size_t elements = 0;
  /// Whether a run shrinks with the batch. Otherwise their number does.
  bool varies = false;
};

/// Sizes are those of the largest batch. OpCall gives those of a call.
struct Op {
  bool communicates() const { return !groups.empty(); }
  bool isFused() const { return communicates() && !gemms.empty(); }
  bool isTableOp() const { return kind >= OpKind::AllToAllV; }
  /// Whether each member gets its own part of what a rank contributes.
  bool scatters() const;
  /// Whether the result holds a chunk of every member, rather than reducing.
  bool joins() const;

  size_t groupSize() const { return groups.front().size(); }
  size_t chunkBytes() const { return chunkElements * sizeOf(type); }
  /// Of one rank's part in the op's collective.
  size_t inputBytes() const {
    return chunkBytes() * (scatters() ? groupSize() : 1);
  }

  /// Such as "all_gather at mlp.mlir:3:8".
  std::string describe() const;
  /// Throws if the op lacks it.
  const KernelSpec &tableKernel(const char *key) const;

  int index = 0;
  OpKind kind = OpKind::Gemm;
  std::string location;
  int64_t maxBatch = 1;

  /// These four also describe the collective within a fused op.
  Groups groups;
  ElementType type = ElementType::F32;
  size_t chunkElements = 0;
  Reduction reduction = Reduction::Sum;

  Run inputRun, resultRun;
  bool isAsync = false;
  /// Of a wait.
  size_t awaited = 0;

  /// The elements of each tensor that an all-reduce takes.
  std::vector<size_t> parts;
  Algorithm algorithm = Algorithm::Library;
  /// Whether falling back to another algorithm is an error.
  bool isRequired = false;
  bool hasNorm = false;

  /// These four are for the kernel of a collective.
  std::string channel;
  size_t dataBytes = 0;
  bool prefersKernel = false, usesSymmetricScratch = false;

  std::vector<GemmShape> gemms;
  /// Whether a GEMM includes elementwise ops that only `kernel` knows.
  bool hasEpilogue = false;
  bool returnsGathered = false;
  size_t copyBytes = 0;
  std::optional<KernelSpec> kernel, acquire, collect, withoutMulticast,
      normAlone;

  ExchangeSpec exchange;
  /// The groups whose members hold the shards of `embeddings`.
  Groups shards;
  std::vector<EmbeddingSpec> embeddings;
  std::map<std::string, KernelSpec> tableKernels;

  /// Of a `kernel` op, a table op or one of the four collectives.
  size_t operandCount = 0;
};

struct FunctionSpec {
  std::string name, symbol;
  std::vector<VaryingType> arguments, results;
  int64_t maxBatch = 1;
  size_t scratchBytes = 0;
  /// For each argument, the result that may share its buffer.
  std::vector<std::optional<size_t>> updatedInto;
};

struct Manifest {
  /// Throws unless `text` is a manifest that is consistent in itself.
  static Manifest parse(std::string_view text);

  /// Functions run one at a time, so they share one arena.
  size_t scratchBytes() const;

  int abiVersion = 0;
  bool forGpu = false;
  int ranks = 0;
  std::string target, planHash, hostCpu, ptxArch, cubinArch;
  size_t constantsBytes = 0;
  std::vector<FunctionSpec> functions;
  std::vector<Op> ops;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_MANIFEST_H
