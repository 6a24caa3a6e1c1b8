//===- CpuDevice.cpp - Ranks that share a machine's memory ----------------===//

#include "devices/cpu/CpuDevice.h"

#include "core/SharedMemory.h"
#include "transports/shm/AllReduce.h"
#include "devices/cpu/Embeddings.h"
#include "devices/cpu/HostBuffer.h"
#include "transports/mpi/NetworkOps.h"
#include "devices/cpu/Workspace.h"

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

int chooseThreads(const ContextSetup &setup) {
  if (setup.options.cpuThreads != 0)
    return setup.options.cpuThreads;
  return std::max<int>(1, countUsableCores() / setup.hosts.neighbours().size());
}

/// All ranks come to the same answer. Throws if MPI is needed and missing.
bool spansHosts(const RankSetup &setup, const Op &op) {
  for (const Group &group : op.groups) {
    std::optional<int> member = setup.hosts.findDistantMember(group);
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

bool gainsFromRemoteMemory(const Op &op) {
  return op.kind == OpKind::AllToAllV
             ? TableExchange::gainsFromRemoteMemory(op)
             : AllReduce::readsRemotely({op, op.maxBatch, nullptr});
}

class CpuDevice final : public Device {
public:
  explicit CpuDevice(const ContextSetup &setup)
      : setup(setup), threads(chooseThreads(setup)),
        rosterMemory(
            mapSharedMemory(setup.bootstrap, setup.hosts,
                            setup.bootstrap.size * sizeof(Roster::Entry))),
        roster(setup, reinterpret_cast<Roster::Entry *>(rosterMemory.data()),
               /*hasOwnCore=*/std::ssize(setup.hosts.neighbours()) <=
                   sysconf(_SC_NPROCESSORS_ONLN)),
        workspace(setup) {}

  std::unique_ptr<Executable> load(const RankSetup &program) override;

  Address allocate(size_t bytes) override {
    Mapping buffer = allocateHostBuffer(bytes);
    Address address = toAddress(buffer.data());
    allocations.emplace(address, std::move(buffer));
    return address;
  }

  void free(Address address) override { allocations.erase(address); }

  void copyToDevice(Address to, const void *from, size_t bytes) override {
    std::memcpy(toPointer(to), from, bytes);
  }

  void copyToHost(void *to, Address from, size_t bytes) override {
    std::memcpy(to, toPointer(from), bytes);
  }

  // The others have their own mappings, so there is nothing to wait for.
  void disconnect() override { roster.leave(); }
  void abandon() noexcept override {
    roster.leave();
    if (setup.network)
      setup.network->stopBackground();
  }

  ContextSetup setup;
  int threads;
  Mapping rosterMemory;
  Roster roster;
  Workspace workspace;
  std::optional<RemoteMemory> remote;
  /// MPI's communicators for the groups that exchange tables across hosts.
  std::map<Groups, mpi::Handle> tableGroups;
  /// Its temporary memory ends with the last program.
  std::weak_ptr<Gemms> gemms;

private:
  std::map<Address, Mapping> allocations;
};

class CpuProgram final : public Executable {
public:
  CpuProgram(CpuDevice &device, const RankSetup &setup)
      : device(device), manifest(setup.program.manifest),
        updated(manifest, setup.bootstrap.rank),
        updateCounts(updated.size(), setup.options.earlierUpdates),
        gemms(device.gemms.lock()) {
    if (!gemms)
      device.gemms = gemms = std::make_shared<Gemms>(device.threads);
    connectHosts(setup);
    connectNeighbours(setup);
    for (const Op &op : manifest.ops)
      ops.push_back(prepare(op, setup.bootstrap.rank));
  }

  Address beginCall() override { return device.workspace.scratch(); }
  void runOp(const OpCall &call) override { ops[call.op.index](call); }
  void endCall() override { checkFault(fault, manifest); }

  void report(nlohmann::json &object) override {
    object = {{"device", "cpu"},
              {"threads", device.threads},
              {"reads_remotely", device.remote.has_value()},
              {"workspace_bytes", device.workspace.bytes()}};
    updated.report(object, [&](size_t number) { return updateCounts[number]; });
    if (usesNetwork)
      object["mpi_in_background"] =
          device.setup.network->progressesInBackground();
  }

private:
  PreparedOp prepare(const Op &op, int rank) {
    for (const GemmShape &shape : op.gemms)
      gemms->prepare(shape);
    if (op.communicates())
      return std::bind_front(&GroupOps::run, channels.at(op.groups).get());
    if (op.isTableOp())
      return prepareEmbeddings(op, rank, fault, updated, updateCounts);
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
      gemms->run(shape, call.takeGemm(lhs, shape));
    };
  }

  void connectHosts(const RankSetup &setup) {
    std::map<Groups, bool> exchangesTables;
    for (const Op &op : manifest.ops)
      if (spansHosts(setup, op))
        exchangesTables[op.groups] |= op.kind == OpKind::AllToAllV;
    for (const auto &[groups, isNeeded] : exchangesTables) {
      if (!isNeeded || device.tableGroups.contains(groups))
        continue;
      Membership group(groups, setup.bootstrap.rank);
      setup.bootstrap.barrier();
      device.tableGroups[groups] =
          setup.network->split(group.groupIndex, group.index);
    }
    int tag = mpi::Network::kGatherTag;
    for (const auto &[groups, isNeeded] : exchangesTables) {
      ++tag;
      if (!setup.hosts.findDistantMember(
              Membership(groups, setup.bootstrap.rank).members))
        continue;
      channels[groups] = std::make_unique<NetworkOps>(
          setup, groups, tag, isNeeded ? device.tableGroups.at(groups) : 0,
          *gemms, TableExchange(manifest, fault));
      usesNetwork = true;
      setup.network->progressInBackground();
    }
  }

  /// All ops with the same groups take turns on one channel.
  void connectNeighbours(const RankSetup &setup) {
    Workspace::Needs needs{.scratchBytes = manifest.scratchBytes()};
    for (const Op &op : manifest.ops)
      if (op.communicates())
        needs.slotBytes[op.groups] =
            std::max(needs.slotBytes[op.groups], slotBytesFor(op));
    lease = device.workspace.reserve(needs);

    if (!device.remote &&
        std::ranges::any_of(manifest.ops, gainsFromRemoteMemory))
      device.remote = RemoteMemory::connect(setup.bootstrap, setup.hosts);
    const RemoteMemory *reach = device.remote ? &*device.remote : nullptr;
    for (const auto &[groups, bytes] : needs.slotBytes)
      if (!channels.contains(groups))
        channels[groups] = std::make_unique<ChannelOps>(
            Channel(setup, device.roster, {groups, setup.bootstrap.rank},
                    device.workspace.slotsOf(groups)),
            *gemms, reach, TableExchange(manifest, fault, reach));
  }

  CpuDevice &device;
  const Manifest &manifest;
  bool usesNetwork = false;
  /// The word of TablesAbi.h.
  uint64_t fault = 0;
  UpdatedTables updated;
  std::vector<uint64_t> updateCounts;
  std::shared_ptr<Gemms> gemms;
  Lease lease;
  std::map<Groups, std::unique_ptr<GroupOps>> channels;
  std::vector<PreparedOp> ops;
};

std::unique_ptr<Executable> CpuDevice::load(const RankSetup &program) {
  return std::make_unique<CpuProgram>(*this, program);
}

} // namespace

std::unique_ptr<Device> createDevice(const ContextSetup &setup) {
  return std::make_unique<CpuDevice>(setup);
}

} // namespace commfuse::runtime::cpu
