//===- Launcher.cpp - The job of mpirun or torchrun -----------------------===//

#include "Launcher.h"

#include "TorchStore.h"

#include "transports/mpi/Network.h"

#include <charconv>

namespace commfuse::run {
namespace {

std::string readText(const char *name) {
  const char *text = std::getenv(name);
  if (!text)
    fail("a launcher seems to have started this process, but ", name,
         " is not set");
  return text;
}

int readNumber(const char *name, int end = INT_MAX) {
  std::string text = readText(name);
  int number = -1;
  const char *last = text.data() + text.size();
  if (std::from_chars(text.data(), last, number).ptr != last || number < 0 ||
      number >= end)
    fail(name, " is '", text, "', which is no number below ", end);
  return number;
}

class MpiWorker final : public Worker {
public:
  explicit MpiWorker(const Launcher &launcher)
      : Worker(launcher.rank, launcher.ranks),
        api(mpi::load(launcher.kind == Launcher::Kind::Mpich)) {
    int provided = 0;
    if (api.initThread(nullptr, nullptr, mpi::kThreadSerialized, &provided) !=
        mpi::kSuccess)
      fail("MPI cannot start");
    network.emplace(api, api.world, std::chrono::minutes(kPatienceMinutes));
    if (network->rank() != rank || network->size() != ranks)
      fail("mpirun has started ", ranks,
           " processes, and the MPI library sees ", network->size(),
           "; put mpirun's own on LD_LIBRARY_PATH");
  }

  void gather(const void *own, void *all, size_t bytes, int readers) override {
    network->gather(own, all, bytes, readers);
  }

  void addTo(CommfuseRankOptions &options) override {
    options.rank = rank;
    options.mpiComm = &api.world;
  }

  void leave() override {
    network.reset();
    api.finalize();
  }

private:
  const mpi::Api &api;
  std::optional<mpi::Network> network;
};

class TorchWorker final : public Worker {
public:
  explicit TorchWorker(const Launcher &launcher)
      : Worker(launcher.rank, launcher.ranks),
        store(readText("MASTER_ADDR"), readText("MASTER_PORT"),
              std::chrono::minutes(kPatienceMinutes)),
        prefix("commfuse/" + readText("TORCHELASTIC_RESTART_COUNT")) {
    // The store outlives this run, and the job may have had others.
    prefix += concat("/", store.increment(concat(prefix, "/runs/", rank)));
  }

  void gather(const void *own, void *all, size_t bytes, int readers) override {
    uint64_t meeting = meetings++;
    store.set(keyOf(meeting, rank), {static_cast<const char *>(own), bytes});
    for (int peer = 0; peer < ranks && rank < readers; ++peer) {
      std::optional<std::string> value = store.get(keyOf(meeting, peer));
      if (!value)
        fail("rank ", peer, " has not responded for ", kPatienceMinutes,
             " minutes");
      if (value->size() != bytes)
        fail("ranks ", rank, " and ", peer, " differ in their options");
      value->copy(static_cast<char *>(all) + peer * bytes, bytes);
    }
    // Every rank has come here, and so has done with earlier meetings.
    for (; readers == ranks && oldestKept < meeting; ++oldestKept)
      store.erase(keyOf(oldestKept, rank));
  }

private:
  std::string keyOf(uint64_t meeting, int writer) const {
    return concat(prefix, "/", meeting, "/", writer);
  }

  TorchStore store;
  std::string prefix;
  uint64_t meetings = 0, oldestKept = 0;
};

} // namespace

std::optional<Launcher> Launcher::find() {
  struct Variables {
    Kind kind;
    const char *sign, *rank, *ranks, *localRank;
  };
  // torchrun comes first, since mpirun may have started it on each machine.
  constexpr Variables kLaunchers[] = {
      {Kind::Torchrun, "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {Kind::OpenMpi, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {Kind::Mpich, "PMI_SIZE", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"}};
  for (const Variables &names : kLaunchers) {
    if (!std::getenv(names.sign))
      continue;
    int ranks = readNumber(names.ranks);
    if (ranks <= 1)
      return std::nullopt;
    return Launcher{names.kind, readNumber(names.rank, ranks), ranks,
                    readNumber(names.localRank, ranks)};
  }
  return std::nullopt;
}

std::unique_ptr<Worker> Launcher::join() const {
  if (kind != Kind::Torchrun)
    return std::make_unique<MpiWorker>(*this);
  if (readText("TORCHELASTIC_USE_AGENT_STORE") != "True")
    fail("this torchrun does not share its store with its workers; give it "
         "--rdzv-backend static");
  return std::make_unique<TorchWorker>(*this);
}

} // namespace commfuse::run
