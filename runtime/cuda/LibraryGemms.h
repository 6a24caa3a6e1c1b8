//===- LibraryGemms.h - Matrix products through cuBLASLt --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_LIBRARYGEMMS_H
#define COMMFUSE_RUNTIME_CUDA_LIBRARYGEMMS_H

#include "core/Cache.h"
#include "cuda/BlasLt.h"
#include "cuda/Gpu.h"

namespace commfuse::runtime::cuda {

class LibraryGemms {
public:
  LibraryGemms(Gpu &gpu, const lt::Api &api, size_t workspaceBytes);

  /// Chooses an algorithm now, as the first `run` of `shape` would. Throws if
  /// the library has none.
  void prepare(const GemmShape &shape) { getPlan(shape); }
  void run(const GemmShape &shape, const GemmOperands &operands);

private:
  template <typename Handle>
  using Owned = Owned<Handle, lt::Status>;

  struct Plan {
    Owned<lt::Operation> operation;
    Owned<lt::MatrixLayout> weight, lhs, result;
    lt::Heuristic choice;
  };

  const Plan &getPlan(const GemmShape &shape) {
    return plans.get(shape, [&] { return createPlan(shape); });
  }
  Plan createPlan(const GemmShape &shape) const;
  Owned<lt::Operation> describeOperation(const GemmShape &shape) const;
  Owned<lt::MatrixLayout> describeMatrix(ElementType type, int64_t rows,
                                         int64_t columns) const;
  Owned<lt::Preference> describePreference() const;
  template <typename T>
  void set(lt::Operation operation, lt::OperationAttribute attribute,
           T value) const;
  void check(lt::Status status, std::string_view action) const;

  Gpu &gpu;
  const lt::Api &api;
  Owned<lt::Handle> handle;
  Cache<GemmShape, Plan> plans;
  /// Fixed, so that a new batch allocates nothing on the GPU.
  uint64_t workspaceBytes;
  Address workspace;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_LIBRARYGEMMS_H
