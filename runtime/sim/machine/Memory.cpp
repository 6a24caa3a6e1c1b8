//===- Memory.cpp - The address space that all GPUs share -----------------===//

#include "sim/machine/Memory.h"

#include "core/Error.h"

#include <utility>

namespace commfuse::runtime::sim {

/// Far less than a real GPU has, because the host must hold it all.
constexpr uint64_t kBytesPerGpu = uint64_t{4} << 30;
/// Allocations lie far apart, and no address is used twice, so that a stray
/// access never lands in another.
constexpr uint64_t kGapBytes = uint64_t{1} << 24;

Region::Region(uint64_t base, uint64_t size, int gpu)
    : base(base), gpu(gpu), bytes(size, kPoison),
      shadow(size, isShared() ? SharedAsyncFenced : GlobalAsyncFenced) {}

std::string hex(uint64_t value) { return concat("0x", std::hex, value); }

std::string describe(const Region &region, uint64_t offset) {
  if (region.isShared())
    return concat("shared address ", hex(region.base + offset - kSharedWindow));
  return concat("global address ", hex(region.base + offset), " (byte ", offset,
                " of a ", region.bytes.size(), "-byte allocation on rank ",
                region.gpu, ")");
}

uint64_t GlobalMemory::reserve(uint64_t bytes) {
  return std::exchange(nextBase,
                       nextBase + (bytes / kGapBytes + 2) * kGapBytes);
}

Region *GlobalMemory::allocate(int gpu, uint64_t bytes,
                               std::optional<uint64_t> address) {
  if (bytes > kBytesPerGpu - usedBytes[gpu])
    return nullptr;
  uint64_t base = address ? *address : reserve(bytes);
  auto &region = regions[base] = std::make_unique<Region>(base, bytes, gpu);
  usedBytes[gpu] += bytes;
  return region.get();
}

uint64_t GlobalMemory::addMulticast(Multicast multicast) {
  uint64_t base = reserve(multicast.bytes);
  multicasts[base] = std::move(multicast);
  return base;
}

bool GlobalMemory::isVacant(uint64_t address, uint64_t bytes) const {
  auto above = regions.lower_bound(address + bytes);
  if (above == regions.begin())
    return true;
  const Region &below = *std::prev(above)->second;
  return below.base + below.bytes.size() <= address;
}

bool GlobalMemory::free(uint64_t base) {
  auto node = regions.extract(base);
  if (!node)
    return multicasts.erase(base);
  usedBytes[node.mapped()->gpu] -= node.mapped()->bytes.size();
  freed.push_back(std::move(node.mapped()));
  lastFound = nullptr;
  return true;
}

Region *GlobalMemory::find(uint64_t address, uint64_t bytes) {
  if (lastFound && lastFound->holds(address, bytes))
    return lastFound;
  auto above = regions.upper_bound(address);
  if (above == regions.begin() ||
      !std::prev(above)->second->holds(address, bytes))
    return nullptr;
  return lastFound = std::prev(above)->second.get();
}

std::vector<uint64_t> GlobalMemory::expandMulticast(uint64_t address,
                                                    uint64_t bytes) const {
  auto above = multicasts.upper_bound(address);
  if (above == multicasts.begin())
    return {};
  const auto &[base, multicast] = *std::prev(above);
  if (bytes > multicast.bytes || address - base > multicast.bytes - bytes)
    return {};
  std::vector<uint64_t> members = multicast.members;
  for (uint64_t &member : members)
    member += address - base;
  return members;
}

std::string GlobalMemory::explain(uint64_t address) const {
  if (!expandMulticast(address, 1).empty())
    return concat("global address ", hex(address),
                  " is a multicast address, which only multimem may use");
  constexpr uint64_t near = kGapBytes / 2;
  auto above = regions.upper_bound(address + near);
  if (above != regions.begin()) {
    const Region &region = *std::prev(above)->second;
    auto offset = int64_t(address - region.base);
    if (offset < int64_t(region.bytes.size() + near))
      return concat("global address ", hex(address), " is byte ", offset,
                    " of a ", region.bytes.size(), "-byte allocation on rank ",
                    region.gpu);
  }
  return concat("global address ", hex(address), " is in no live allocation");
}

} // namespace commfuse::runtime::sim
