//===- GpuSteps.h - The primitives on a GPU ---------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GPUSTEPS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GPUSTEPS_H

#include "devices/cuda/Libraries.h"
#include "devices/cuda/TableOps.h"
#include "transports/peer/EmulatedLink.h"

namespace commfuse::runtime::cuda {

/// Async ops that do not communicate run there too.
bool usesSideQueue(const Op &op, const schema::Alternative &alternative);

struct GpuAlternative : PreparedAlternative {
  using PreparedAlternative::PreparedAlternative;

  /// Either is null if the alternative does not use it.
  const Channel *channel = nullptr;
  Communicator *communicator = nullptr;
};

/// Prepares the alternatives of one program, and holds what their steps share.
class GpuSteps {
public:
  GpuSteps(GpuContext &context, const RankSetup &setup);

  /// These two are collective. The workspace must fit the program.
  GpuAlternative prepare(const Op &op, const schema::Alternative &spec);
  void warmUp();

  /// The current stream is the alternative's main queue.
  void run(const GpuAlternative &alternative, const OpCall &call,
           uint64_t member);

  const Kernels &getKernels() const { return kernels; }
  /// These two are null unless a step needs them.
  TableOps *getTableOps() { return tableOps ? &*tableOps : nullptr; }
  cu::Stream getSideStream() const { return sideStream.get(); }

private:
  struct Preparer;

  PreparedStep moveTo(schema::Queue queue, PreparedStep step);
  TableOps &useTableOps();

  GpuContext &context;
  Gpu &gpu;
  RankSetup setup;
  Kernels kernels;
  Libraries libraries;
  std::optional<TableOps> tableOps;
  std::optional<EmulatedLink> emulatedLink;
  std::shared_ptr<cu::OpaqueStream> sideStream;
  /// By token. A wait takes an event as it is then, so all ops share them.
  std::vector<Owned<cu::Event>> events;
  /// Whether CUDA may run a put or a signal of the current op as a kernel, for
  /// which a kernel that waits for it must leave room.
  bool sendsWithKernels = false;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GPUSTEPS_H
