//===- Counters.cpp - What a profiler would count -------------------------===//

#include "sim/machine/Counters.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace commfuse::runtime::sim {

constexpr unsigned kSectorBytes = 32;
constexpr unsigned kBanks = 32, kBankBytes = 4;

namespace {
/// Holds at most one value for each lane, or for each bank.
class SmallSet {
public:
  bool insert(uint64_t value) {
    auto end = values.begin() + count;
    if (std::find(values.begin(), end, value) != end)
      return false;
    values[count++] = value;
    return true;
  }

private:
  Lanes values;
  unsigned count = 0;
};
} // namespace

void Counters::countBytes(const Place &place, uint64_t bytes, Effect effect) {
  bool reads = effect == Effect::Read;
  (reads ? loadBytes : storeBytes) += bytes;
  if (int owner = place.region->gpu; owner != gpu)
    linkBytes[reads ? std::pair(owner, gpu) : std::pair(gpu, owner)] += bytes;
}

void Counters::countTransfer(const Place &place, uint64_t bytes,
                             Effect effect) {
  if (place.region->isShared() || !bytes)
    return;
  countBytes(place, bytes, effect);
  (effect == Effect::Read ? loadSectors : storeSectors) +=
      (place.address() + bytes - 1) / kSectorBytes -
      place.address() / kSectorBytes + 1;
}

unsigned Counters::countRequest(const Places &places, LaneMask lanes,
                                unsigned bytes, Effect effect) {
  LaneMask shared = 0;
  SmallSet sectors;
  forEachLane(lanes, [&](unsigned lane) {
    const Place &place = places[lane];
    if (!place.region)
      return;
    if (place.region->isShared()) {
      shared |= maskOf(lane);
      return;
    }
    countBytes(place, bytes, effect);
    (effect == Effect::Read ? loadSectors : storeSectors) +=
        sectors.insert(place.address() / kSectorBytes);
  });
  return countBanks(places, shared, bytes);
}

/// Lanes are served 128 bytes at a time. Those that want different words of
/// one bank take turns.
unsigned Counters::countBanks(const Places &places, LaneMask lanes,
                              unsigned bytes) {
  unsigned width = std::max(bytes, kBankBytes);
  unsigned together = kBanks * kBankBytes / width, conflicts = 0;
  for (unsigned first = 0; first < kWarpSize && lanes >> first;
       first += together) {
    std::array<unsigned, kBanks> turns = {};
    SmallSet words;
    forEachLane(lanes & (kAllLanes >> (kWarpSize - together) << first),
                [&](unsigned lane) {
                  uint64_t word = places[lane].address() / width;
                  turns[word % together] += words.insert(word);
                });
    unsigned wavefronts = std::ranges::max(turns);
    sharedWavefronts += wavefronts;
    conflicts += wavefronts ? wavefronts - 1 : 0;
  }
  return conflicts;
}

std::string toJson(const CounterTable &table) {
  using Json = nlohmann::ordered_json;
  Json rows = Json::array();
  for (const auto &[key, counters] : table) {
    Json links = Json::array();
    for (const auto &[ends, bytes] : counters.linkBytes)
      links.push_back(
          {{"from", ends.first}, {"to", ends.second}, {"bytes", bytes}});
    Json sites = Json::array();
    uint64_t conflicts = 0;
    for (const auto &[site, count] : counters.bankConflicts) {
      sites.push_back({{"line", site.first},
                       {"opcode", site.second},
                       {"conflicts", count}});
      conflicts += count;
    }
    rows.push_back({{"kernel", key.first},
                    {"gpu", key.second},
                    {"launches", counters.launches},
                    {"warp_instructions", counters.warpInstructions},
                    {"global_load_bytes", counters.loadBytes},
                    {"global_load_sectors", counters.loadSectors},
                    {"global_store_bytes", counters.storeBytes},
                    {"global_store_sectors", counters.storeSectors},
                    {"shared_wavefronts", counters.sharedWavefronts},
                    {"shared_bank_conflicts", conflicts},
                    {"bank_conflict_sites", sites},
                    {"links", links}});
  }
  return rows.dump();
}

} // namespace commfuse::runtime::sim
