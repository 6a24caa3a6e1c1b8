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

Region *GlobalMemory::allocate(int gpu, uint64_t bytes) {
  if (bytes > kBytesPerGpu - usedBytes[gpu])
    return nullptr;
  uint64_t base = reserve(bytes);
  auto &region = regions[base] = std::make_shared<Region>(base, bytes, gpu);
  usedBytes[gpu] += bytes;
  return region.get();
}

uint64_t GlobalMemory::addMulticast(Multicast multicast) {
  uint64_t base = reserve(multicast.bytes);
  multicasts[base] = std::move(multicast);
  return base;
}

bool GlobalMemory::mapAgain(uint64_t address, uint64_t base) {
  auto found = regions.find(base);
  if (found == regions.end())
    return false;
  if (auto above = regions.lower_bound(address + found->second->bytes.size());
      above != regions.begin() &&
      std::prev(above)->first + std::prev(above)->second->bytes.size() >
          address)
    return false;
  regions[address] = found->second;
  return true;
}

bool GlobalMemory::free(uint64_t base) {
  auto node = regions.extract(base);
  if (!node)
    return multicasts.erase(base);
  lastFound = {};
  if (node.mapped().use_count() == 1) {
    usedBytes[node.mapped()->gpu] -= node.mapped()->bytes.size();
    freed.push_back(std::move(node.mapped()));
  }
  return true;
}

Place GlobalMemory::find(uint64_t address, uint64_t bytes) {
  auto &[start, region] = lastFound;
  auto holds = [&] {
    return region->holds(address - start + region->base, bytes);
  };
  if (!region || !holds()) {
    auto above = regions.upper_bound(address);
    if (above == regions.begin())
      return {};
    lastFound = {std::prev(above)->first, std::prev(above)->second.get()};
    if (!holds())
      return {};
  }
  return {region, region->bytes.data() + (address - start)};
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
    auto offset = int64_t(address - std::prev(above)->first);
    if (offset < int64_t(region.bytes.size() + near))
      return concat("global address ", hex(address), " is byte ", offset,
                    " of a ", region.bytes.size(), "-byte allocation on rank ",
                    region.gpu);
  }
  return concat("global address ", hex(address), " is in no live allocation");
}

} // namespace commfuse::runtime::sim
