//===- CpuDevice.cpp - Ranks that share a machine's memory ----------------===//

#include "cpu/CpuDevice.h"

#include "core/SharedMemory.h"
#include "cpu/AllReduce.h"
#include "cpu/Embeddings.h"
#include "cpu/HostBuffer.h"
#include "cpu/NetworkOps.h"

#include <nlohmann/json.hpp>
#include <sched.h>

namespace commfuse::runtime::cpu {
namespace {

int countUsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0)
    return std::thread::hardware_concurrency();
  return CPU_COUNT(&cores);
}

int chooseThreads(const RankSetup &setup) {
  if (setup.options.cpuThreads != 0)
    return setup.options.cpuThreads;
  return std::max<int>(1, countUsableCores() / setup.hosts.neighbours().size());
}

/// A member that is not on the host of the first, if there is one.
std::optional<int> findDistantMember(const Hosts &hosts, const Group &group) {
  for (int member : group)
    if (!hosts.areTogether(member, group.front()))
      return member;
  return std::nullopt;
}

/// All ranks come to the same answer. Throws if MPI is needed and missing.
bool spansHosts(const RankSetup &setup, const Op &op) {
  for (const Group &group : op.groups) {
    std::optional<int> member = findDistantMember(setup.hosts, group);
    if (member && !setup.network)
      fail(op.describe(), " joins rank ", group.front(), " on ",
           setup.hosts.nameOf(group.front()), " with rank ", *member, " on ",
           setup.hosts.nameOf(*member),
           ". cpu ranks need MPI unless they share a machine, a container and "
           "a user: start them with mpirun, or pass an MPI communicator");
    if (member)
      return true;
  }
  return false;
}

class CpuDevice final : public Device {
public:
  explicit CpuDevice(const RankSetup &setup)
      : manifest(setup.program.manifest), network(setup.network),
        threads(chooseThreads(setup)), gemms(threads) {
    connectHosts(setup);
    connectNeighbours(setup);
    for (const Op &op : manifest.ops)
      ops.push_back(prepare(op, setup.bootstrap.rank));
  }

  Address allocate(size_t bytes) override {
    Mapping buffer = allocateHostBuffer(bytes);
    Address address = toAddress(buffer.data());
    allocations.emplace(address, std::move(buffer));
    return address;
  }

  bool free(Address address) override { return allocations.erase(address); }

  void copyToDevice(Address to, const void *from, size_t bytes) override {
    std::memcpy(toPointer(to), from, bytes);
  }

  void copyToHost(void *to, Address from, size_t bytes) override {
    std::memcpy(to, toPointer(from), bytes);
  }

  void runOp(const OpCall &call) override { ops[call.op.index](call); }
  void endCall() override { checkFault(fault, manifest); }

  // The others have their own mappings, so there is nothing to wait for.
  void disconnect() override { roster->leave(); }
  void abandon() noexcept override {
    roster->leave();
    if (network)
      network->stopBackground();
  }

  void report(nlohmann::json &object) override {
    object = {{"device", "cpu"},
              {"threads", threads},
              {"reads_remotely", remote.has_value()}};
    if (usesNetwork)
      object["mpi_in_background"] = network->progressesInBackground();
  }

private:
  PreparedOp prepare(const Op &op, int rank) {
    for (const GemmShape &shape : op.gemms)
      gemms.prepare(shape);
    if (op.communicates())
      return std::bind_front(&GroupOps::run, channels.at(op.groups).get());
    if (op.isTableOp())
      return prepareEmbeddings(op, rank, fault);
    if (op.kind == OpKind::Wait) {
      const Op &awaited = manifest.ops[op.awaited];
      if (!awaited.communicates())
        return [](OpCall) {};
      return [&awaited, &channel = *channels.at(awaited.groups)](OpCall) {
        channel.wait(awaited);
      };
    }
    return [this](OpCall call) {
      GemmShape shape = call.scale(call.op.gemms.front());
      Address lhs = call.take();
      gemms.run(shape, call.takeGemm(lhs, shape));
    };
  }

  void connectHosts(const RankSetup &setup) {
    std::map<Groups, bool> exchangesTables;
    for (const Op &op : manifest.ops)
      if (spansHosts(setup, op))
        exchangesTables[op.groups] |= op.kind == OpKind::AllToAllV;
    std::map<Groups, mpi::Handle> tableGroups;
    for (const auto &[groups, isNeeded] : exchangesTables) {
      if (!isNeeded)
        continue;
      Membership group(groups, setup.bootstrap.rank);
      setup.bootstrap.barrier();
      tableGroups[groups] = network->split(group.groupIndex, group.index);
    }
    int tag = mpi::Network::kGatherTag;
    for (const auto &[groups, isNeeded] : exchangesTables) {
      ++tag;
      if (!findDistantMember(setup.hosts,
                             Membership(groups, setup.bootstrap.rank).members))
        continue;
      channels[groups] =
          std::make_unique<NetworkOps>(setup, groups, tag, tableGroups[groups],
                                       gemms, TableExchange(manifest, fault));
      usesNetwork = true;
      network->progressInBackground();
    }
  }

  /// All ops with the same groups take turns on one channel.
  void connectNeighbours(const RankSetup &setup) {
    std::map<Groups, size_t> slotBytes;
    for (const Op &op : setup.program.manifest.ops)
      if (op.communicates())
        slotBytes[op.groups] = std::max(slotBytes[op.groups], slotBytesFor(op));

    const Hosts &hosts = setup.hosts;
    int ranks = hosts.neighbours().size();
    Layout layout;
    layout.add(setup.bootstrap.size * sizeof(Roster::Entry));
    std::map<Groups, std::vector<size_t>> offsets;
    for (const auto &[groups, bytes] : slotBytes)
      for (const Group &group : groups) {
        bool isHere = hosts.areTogether(group.front(), setup.bootstrap.rank) &&
                      !findDistantMember(hosts, group);
        offsets[groups].push_back(
            layout.add(isHere ? Channel::bytesFor(group.size(), bytes) : 0));
      }
    checkFitsInMemory(layout.size() +
                          ranks * setup.program.manifest.scratchBytes(),
                      "the ranks' working buffers");

    if (std::ranges::any_of(setup.program.manifest.ops, [](const Op &op) {
          return op.kind == OpKind::AllToAllV
                     ? TableExchange::gainsFromRemoteMemory(op)
                     : AllReduce::readsRemotely({op, op.maxBatch, nullptr});
        }))
      remote = RemoteMemory::connect(setup.bootstrap, hosts);
    shared = mapSharedMemory(setup.bootstrap, hosts, layout.size());
    roster.emplace(setup, reinterpret_cast<Roster::Entry *>(shared.data()),
                   /*hasOwnCore=*/ranks <= sysconf(_SC_NPROCESSORS_ONLN));
    for (const auto &[groups, bytes] : slotBytes) {
      if (channels.contains(groups))
        continue;
      Membership group(groups, setup.bootstrap.rank);
      std::byte *memory = shared.data() + offsets[groups][group.groupIndex];
      const RemoteMemory *reach = remote ? &*remote : nullptr;
      channels[groups] = std::make_unique<ChannelOps>(
          Channel(setup, *roster, group, memory, bytes), gemms, reach,
          TableExchange(manifest, fault, reach));
    }
  }

  const Manifest &manifest;
  /// Null unless the caller has given an MPI communicator.
  mpi::Network *network;
  bool usesNetwork = false;
  /// The word of TablesAbi.h.
  uint64_t fault = 0;
  int threads;
  Gemms gemms;
  Mapping shared;
  std::optional<Roster> roster;
  std::optional<RemoteMemory> remote;
  std::map<Groups, std::unique_ptr<GroupOps>> channels;
  std::vector<PreparedOp> ops;
  std::map<Address, Mapping> allocations;
};

} // namespace

std::unique_ptr<Device> createDevice(const RankSetup &setup) {
  return std::make_unique<CpuDevice>(setup);
}

} // namespace commfuse::runtime::cpu
