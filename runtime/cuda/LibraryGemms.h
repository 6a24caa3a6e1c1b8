//===- LibraryGemms.h - Matrix products through cuBLASLt --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_LIBRARYGEMMS_H
#define COMMFUSE_RUNTIME_CUDA_LIBRARYGEMMS_H

#include "cuda/BlasLt.h"
#include "cuda/Gpu.h"

#include <map>

namespace commfuse::runtime::cuda {

class LibraryGemms {
public:
  LibraryGemms(Gpu &gpu, const lt::Api &api);

  /// Chooses an algorithm. Throws if the library has none.
  void prepare(const GemmShape &shape);
  /// `shape` must have been prepared.
  void run(const GemmShape &shape, const GemmOperands &operands);

private:
  template <typename Handle>
  using Owned = Owned<Handle, lt::Status>;

  struct Plan {
    Owned<lt::Operation> operation;
    Owned<lt::MatrixLayout> weight, lhs, result;
    lt::Heuristic choice;
  };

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
  std::map<GemmShape, Plan> plans;
  Address workspace = 0;
  size_t workspaceBytes = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_LIBRARYGEMMS_H
