//===- Workspace.h - The memory that cpu programs share ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_WORKSPACE_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_WORKSPACE_H

#include "core/Tenants.h"
#include "transports/shm/Channel.h"

namespace commfuse::runtime::cpu {

/// The scratch arena and each group's slots, for all programs of a context.
class Workspace {
public:
  struct Needs {
    void include(const Needs &other);
    bool operator==(const Needs &) const = default;

    std::map<Groups, size_t> slotBytes;
    size_t scratchBytes = 0, stagingBytes = 0;
  };

  explicit Workspace(const ContextSetup &setup)
      : setup(setup), tenants([this] { memory.reset(); }) {}

  /// Collective. Fits the memory to all programs that hold a lease.
  Lease reserve(const Needs &needs);

  Address scratch() const { return toAddress(memory->scratch.data()); }
  Address staging() const {
    return scratch() + alignUp(memory->fits.scratchBytes, Layout::kAlignment);
  }
  /// Follows the memory when that moves. For groups on this host.
  Channel::Slots &slotsOf(const Groups &groups) { return slots[groups]; }
  size_t bytes() const {
    return memory->scratch.bytes().size() + memory->shared.bytes().size();
  }

private:
  struct Memory {
    Needs fits;
    Mapping scratch, shared;
  };

  void rebuild(const Needs &needs);

  ContextSetup setup;
  std::optional<Memory> memory;
  std::map<Groups, Channel::Slots> slots;
  Tenants<Needs> tenants;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_WORKSPACE_H
