//===- Hosts.cpp - Which ranks can share memory ---------------------------===//

#include "core/Hosts.h"

#include "core/Error.h"

#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <unistd.h>

namespace commfuse::runtime {
namespace {

struct Identity {
  std::array<char, 256> name{};
  std::array<char, 128> details{};
  int simulatedNode = 0;

  auto operator<=>(const Identity &) const = default;
};

Identity findIdentity(int simulatedNode) {
  Identity own{.simulatedNode = simulatedNode};
  if (const char *name = std::getenv("COMMFUSE_HOST_ID"))
    std::string_view(name).copy(own.name.data(), own.name.size() - 1);
  else
    gethostname(own.name.data(), own.name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  concat(boot, std::filesystem::read_symlink("/proc/self/ns/pid", ignored),
         geteuid())
      .copy(own.details.data(), own.details.size());
  return own;
}

} // namespace

Hosts::Hosts(Bootstrap &bootstrap, int simulatedNode) {
  std::map<Identity, int> firstOf;
  for (const Identity &identity :
       bootstrap.allGather(findIdentity(simulatedNode))) {
    firstRanks.push_back(
        firstOf.try_emplace(identity, firstRanks.size()).first->second);
    names.emplace_back(identity.name.data());
  }
  for (int rank = 0; rank < bootstrap.size; ++rank)
    if (areTogether(rank, bootstrap.rank))
      local.push_back(rank);
}

std::optional<int>
Hosts::findDistantMember(const std::vector<int> &group) const {
  for (int member : group)
    if (!areTogether(member, group.front()))
      return member;
  return std::nullopt;
}

int Hosts::count() const {
  return std::set(firstRanks.begin(), firstRanks.end()).size();
}

} // namespace commfuse::runtime
