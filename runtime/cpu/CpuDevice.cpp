//===- CpuDevice.cpp - Ranks that share a machine's memory ----------------===//

#include "cpu/CpuDevice.h"

#include "cpu/AllReduce.h"
#include "cpu/Embeddings.h"
#include "cpu/HostBuffer.h"
#include "cpu/Ops.h"
#include "cpu/SharedMemory.h"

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
  return std::max(1, countUsableCores() / setup.bootstrap.size);
}

class CpuDevice final : public Device {
public:
  explicit CpuDevice(const RankSetup &setup)
      : manifest(setup.program.manifest), threads(chooseThreads(setup)),
        gemms(threads) {
    connect(setup);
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
  void abandon() noexcept override { roster->leave(); }

  void report(nlohmann::json &object) override {
    object = {{"device", "cpu"},
              {"threads", threads},
              {"reads_remotely", remote.has_value()}};
  }

private:
  PreparedOp prepare(const Op &op, int rank) {
    for (const GemmShape &shape : op.gemms)
      gemms.prepare(shape);
    if (op.communicates())
      return std::bind_front(&ChannelOps::run, &channels.at(op.groups));
    if (op.isTableOp())
      return prepareEmbeddings(op, rank, fault);
    if (op.kind == OpKind::Wait) {
      const Op &awaited = manifest.ops[op.awaited];
      if (!awaited.communicates())
        return [](OpCall) {};
      return [&awaited, &channel = channels.at(awaited.groups)](OpCall) {
        channel.wait(awaited);
      };
    }
    return [this](OpCall call) {
      GemmShape shape = call.scale(call.op.gemms.front());
      Address lhs = call.take();
      gemms.run(shape, call.takeGemm(lhs, shape));
    };
  }

  /// All ops with the same groups take turns on one channel.
  void connect(const RankSetup &setup) {
    std::map<Groups, size_t> slotBytes;
    for (const Op &op : setup.program.manifest.ops)
      if (op.communicates())
        slotBytes[op.groups] = std::max(slotBytes[op.groups], slotBytesFor(op));

    int ranks = setup.bootstrap.size;
    Layout layout;
    layout.add(ranks * sizeof(Roster::Entry));
    std::map<Groups, std::vector<size_t>> offsets;
    for (const auto &[groups, bytes] : slotBytes)
      for (const Group &group : groups)
        offsets[groups].push_back(
            layout.add(Channel::bytesFor(group.size(), bytes)));
    checkFitsInMemory(layout.size() +
                          ranks * setup.program.manifest.scratchBytes(),
                      "the ranks' working buffers");

    if (std::ranges::any_of(setup.program.manifest.ops, [](const Op &op) {
          return AllReduce::readsRemotely({op, op.maxBatch, nullptr});
        }))
      remote = RemoteMemory::connect(setup.bootstrap);
    shared = mapSharedMemory(setup.bootstrap, layout.size());
    roster.emplace(setup, reinterpret_cast<Roster::Entry *>(shared.data()),
                   /*hasOwnCore=*/ranks <= sysconf(_SC_NPROCESSORS_ONLN));
    for (const auto &[groups, bytes] : slotBytes) {
      Membership group(groups, setup.bootstrap.rank);
      std::byte *memory = shared.data() + offsets[groups][group.groupIndex];
      channels.try_emplace(
          groups, Channel(setup, *roster, group, memory, bytes), gemms,
          remote ? &*remote : nullptr, TableExchange(manifest, fault));
    }
  }

  const Manifest &manifest;
  /// The word of TablesAbi.h.
  uint64_t fault = 0;
  int threads;
  Gemms gemms;
  Mapping shared;
  std::optional<Roster> roster;
  std::optional<RemoteMemory> remote;
  std::map<Groups, ChannelOps> channels;
  std::vector<PreparedOp> ops;
  std::map<Address, Mapping> allocations;
};

} // namespace

std::unique_ptr<Device> createDevice(const RankSetup &setup) {
  return std::make_unique<CpuDevice>(setup);
}

} // namespace commfuse::runtime::cpu
