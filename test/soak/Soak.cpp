//===- Soak.cpp - Many mixed calls, with random delays --------------------===//
//
//   commfuse-soak PROGRAM.so DIRECTORY CALLS processes|threads|sim
//
// DIRECTORY has files FUNCTION.N, each with the arguments and the results of
// one call, under commfuse-run's keys. Every bit of every result is checked.
// Each rank prints what its process held after a warm-up, and at the end.
//
//===----------------------------------------------------------------------===//

#include "Children.h"
#include "Rendezvous.h"
#include "Safetensors.h"

#include <algorithm>
#include <filesystem>
#include <list>
#include <malloc.h>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <thread>

using namespace commfuse::run;
namespace fs = std::filesystem;

namespace {

/// One rank's part of a file, on its device.
class Case {
public:
  Case(const fs::path &path, CommfuseRank *rank, int index)
      : function(path.stem()), rank(rank), file(Mapping::readFile(path)),
        tensors(readSafetensors(file.bytes(), path)) {
    for (auto [role, list] :
         {std::pair("arg", &arguments), {"out", &results}}) {
      for (std::string key;
           tensors.contains(key = concat(role, list->size(), ".", index));) {
        const auto &[type, bytes] = tensors[key];
        void *data;
        check(commfuseAllocate(rank, bytes.size(), &data));
        list->push_back(type.at(data));
        if (list == &results)
          expected.push_back(bytes);
        else
          check(commfuseCopyToDevice(rank, data, bytes.data(), bytes.size()));
      }
    }
  }

  void call() {
    check(commfuseCall(rank, function.c_str(), arguments.data(),
                       arguments.size(), results.data(), results.size()));
  }

  /// Also spoils the results, so that the next call must write them again.
  void checkResults(std::vector<std::byte> &space) {
    for (size_t result = 0; result < results.size(); ++result) {
      void *data = results[result].data;
      size_t bytes = expected[result].size();
      space.resize(std::max(space.size(), bytes));
      check(commfuseCopyToHost(rank, space.data(), data, bytes));
      if (bytes && std::memcmp(space.data(), expected[result].data(), bytes))
        fail("result ", result, " of ", function, " is wrong");
      std::fill_n(space.begin(), bytes, std::byte{0xA5});
      check(commfuseCopyToDevice(rank, data, space.data(), bytes));
    }
  }

private:
  std::string function;
  CommfuseRank *rank;
  Mapping file;
  TensorMap tensors;
  std::vector<CommfuseTensor> arguments, results;
  std::vector<std::span<const std::byte>> expected;
};

/// Plain numbers, so that taking them allocates nothing that stays.
struct Holdings {
  size_t heap, mapped, resident, files;

  std::string json() const {
    return concat(R"({"heap": )", heap, R"(, "mapped": )", mapped,
                  R"(, "resident": )", resident, R"(, "files": )", files, "}");
  }
};

/// Threads share all of these, so every rank stands still meanwhile.
Holdings measure(CommfuseRank *rank, Rendezvous::Member &member, int index,
                 int ranks) {
  Holdings held{};
  for (int turn = 0; turn <= ranks; ++turn) {
    member.barrier();
    if (turn != index)
      continue;
    size_t histories = nlohmann::json::parse(commfuseGetReport(rank))
                           .value("sim_history_bytes", size_t{0});
    std::ifstream("/proc/self/statm") >> held.mapped >> held.resident;
    held.mapped *= getpagesize();
    held.resident *= getpagesize();
    held.files = std::ranges::distance(fs::directory_iterator("/proc/self/fd"));
    held.heap = mallinfo2().uordblks + mallinfo2().hblkhd - histories;
  }
  return held;
}

/// Some are long enough for the waiting ranks to go to sleep.
void lag(std::mt19937 &random) {
  if (random() % 8 == 0)
    std::this_thread::sleep_for(std::chrono::microseconds(
        random() % (random() % 32 == 0 ? 3000 : 100)));
}

void soak(const CommfuseProgram *program, CommfuseRankOptions options,
          Rendezvous::Member &member, const std::set<fs::path> &files,
          size_t calls) {
  member.addTo(options);
  CommfuseRank *rank;
  check(commfuseCreateRank(program, &options, &rank));
  std::list<Case> cases;
  std::vector<Case *> order;
  for (const fs::path &path : files)
    order.push_back(&cases.emplace_back(path, rank, options.rank));
  member.barrier();

  std::mt19937 shared, own(options.rank);
  std::vector<std::byte> space;
  size_t made = 0;
  // In bursts, within which a rank can get ahead of the others.
  auto callUntil = [&](size_t end) {
    while (made < end) {
      std::ranges::shuffle(order, shared);
      for (std::span<Case *> rest = order; !rest.empty() && made < end;) {
        auto burst = rest.first(
            std::min<size_t>({1 + shared() % 8, rest.size(), end - made}));
        for (Case *next : burst) {
          lag(own);
          next->call();
        }
        for (Case *done : burst)
          done->checkResults(space);
        made += burst.size();
        rest = rest.subspan(burst.size());
      }
    }
  };
  int ranks = commfuseGetProgramInfo(program)->rankCount;
  callUntil(std::min(calls, std::max(calls / 10, 4 * order.size())));
  // The first time, each rank's report comes to stay.
  measure(rank, member, options.rank, ranks);
  Holdings warm = measure(rank, member, options.rank, ranks);
  callUntil(calls);
  Holdings last = measure(rank, member, options.rank, ranks);
  dprintf(STDOUT_FILENO, "{\"calls\": %zu, \"warm\": %s, \"last\": %s}\n", made,
          warm.json().c_str(), last.json().c_str());
  check(commfuseDestroyRank(rank));
}

} // namespace

int main(int argc, char **argv) {
  return runTool("commfuse-soak", [&] {
    if (argc != 5)
      fail("give PROGRAM.so DIRECTORY CALLS processes|threads|sim");
    OwnedProgram program = openProgram(argv[1]);
    std::set<fs::path> files(fs::directory_iterator(argv[2]), {});
    std::string_view mode = argv[4];
    CommfuseRankOptions options{.structSize = sizeof(options),
                                .device =
                                    mode == "sim" ? COMMFUSE_SIM : COMMFUSE_CPU,
                                .cpuThreads = 1,
                                .firstEpoch = UINT32_MAX - 100};
    int ranks = commfuseGetProgramInfo(program.get())->rankCount;
    Rendezvous rendezvous(ranks, /*takeTurns=*/false);
    Children children;
    auto runRank = [&](int index) {
      Rendezvous::Member member(rendezvous, index);
      soak(program.get(), options, member, files, std::stoul(argv[3]));
    };
    if (mode == "processes")
      for (int index = 0; index < ranks; ++index)
        children.start(concat("rank ", index), [&] { runRank(index); });
    else
      children.start("the ranks", [&] {
        std::vector<std::jthread> threads(ranks);
        for (int index = 0; index < ranks; ++index)
          threads[index] = std::jthread(
              [&, index] { children.runOrExit([&] { runRank(index); }); });
      });
    children.wait();
  });
}
