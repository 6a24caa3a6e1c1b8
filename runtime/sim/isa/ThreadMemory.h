//===- ThreadMemory.h - A thread's checked accesses to memory ---*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_ISA_THREADMEMORY_H
#define COMMFUSE_RUNTIME_SIM_ISA_THREADMEMORY_H

#include "sim/isa/Decoder.h"

namespace commfuse::runtime::sim {

class MBarrier;

/// The ordering that an access or a fence asks for.
struct Semantics {
  Scope scope = Scope::Weak;
  bool acquires = false, releases = false;
  /// A reduction returns nothing, so a later fence acquires nothing from it.
  bool observes = true;

  /// `fallback` supplies what the modifiers leave out.
  static Semantics take(Decoder &decoder, Semantics fallback);
  bool isStrong() const { return scope != Scope::Weak; }
};

/// Cache operators and eviction hints, which change no behaviour. Returns
/// whether a cache-policy operand follows.
bool takeCacheHints(Decoder &decoder);
/// Takes .v2, .v4 or nothing.
unsigned takeVectorLength(Decoder &decoder);

struct Extent {
  unsigned bytes;
  unsigned alignment = bytes;
};

/// Faults unless the generic `address` is aligned, in bounds and in `space`.
Place locate(Warp &warp, unsigned lane, uint64_t address, Extent extent,
             Space space, Effect effect);
Places locateAll(Warp &warp, LaneMask lanes, const Address &address,
                 unsigned bytes, Effect effect);

/// The mbarrier object that `address` points to, which may be uninitialized.
Place locateMBarrier(Warp &warp, unsigned lane, uint64_t address, Space space);
inline Place locateMBarrier(Warp &warp, unsigned lane, const Address &address) {
  return locateMBarrier(warp, lane, address.in(warp, lane), address.space);
}
/// The race check sees each use, so that it must lie between the object's
/// initialization and its invalidation.
MBarrier &useMBarrier(Warp &warp, unsigned lane, const Place &place,
                      Effect effect);

/// An access through the async proxy that the thread begins now.
InFlightAccess beginAsync(Warp &warp, unsigned lane, const Place &place,
                          unsigned bytes, Effect effect);

/// Checks an access for races, and makes the order that it asks for.
void synchronize(Warp &warp, const Place &place, unsigned bytes, Access access,
                 const Semantics &semantics);

/// Writes `bytes`, and tells the spin detection if that changed anything.
/// Returns whether it did.
bool overwrite(Warp &warp, const Place &place, const void *data,
               unsigned bytes);

uint64_t readBits(const std::byte *data, unsigned bytes);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_ISA_THREADMEMORY_H
