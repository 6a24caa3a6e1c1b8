//===- MpiTables.cpp - The CPU's exchange of tables against MPI's ---------===//
//
// Run by mpirun. Each function of the program must take a matrix and its i32
// counts for each table, and return what all_to_all_v makes of them. MPI does
// the same table by table, and packed into one call, on the same buffers. Each
// function gives a line of JSON, whose peer is the faster of those two.
//
//===----------------------------------------------------------------------===//

#include "MpiBenchmark.h"

#include <cstring>

using namespace commfuse::run;

namespace {

struct Table {
  std::byte *input, *result;
  int *counts, *receivedCounts;
  int rowBytes;
  size_t resultBytes;
};

/// The bytes that go to or come from each rank, one rank after another.
struct Extents {
  explicit Extents(int ranks) : sizes(ranks), starts(ranks) {}

  template <typename SizeOf>
  void set(SizeOf sizeOf) {
    for (int peer = 0, end = 0; peer < std::ssize(sizes); ++peer) {
      starts[peer] = end;
      end += sizes[peer] = sizeOf(peer);
    }
  }

  std::vector<int> sizes, starts;
};

class WithMpi {
public:
  WithMpi(std::vector<Table> given, int ranks)
      : tables(std::move(given)), ranks(ranks), sent(ranks), received(ranks),
        counts(ranks * tables.size()), receivedCounts(counts.size()) {
    for (const Table &table : tables)
      outbox.resize(outbox.size() + table.resultBytes);
    inbox = outbox;
  }

  void separately() {
    for (const Table &table : tables) {
      MPI_Alltoall(table.counts, 1, MPI_INT, table.receivedCounts, 1, MPI_INT,
                   MPI_COMM_WORLD);
      sent.set([&](int peer) { return table.counts[peer] * table.rowBytes; });
      received.set([&](int peer) {
        return table.receivedCounts[peer] * table.rowBytes;
      });
      exchange(table.input, table.result);
    }
  }

  void packed() {
    std::byte *next = outbox.data();
    passed.assign(tables.size(), 0);
    sent.set([&](int peer) {
      return forEachTable(peer, next, [&](Table &table, size_t at, int offset) {
        int bytes = (counts[at] = table.counts[peer]) * table.rowBytes;
        std::memcpy(next, table.input + offset, bytes);
        return bytes;
      });
    });
    MPI_Alltoall(counts.data(), tables.size(), MPI_INT, receivedCounts.data(),
                 tables.size(), MPI_INT, MPI_COMM_WORLD);
    received.set([&](int peer) {
      int bytes = 0;
      for (size_t at = peer * tables.size(); const Table &table : tables)
        bytes += receivedCounts[at++] * table.rowBytes;
      return bytes;
    });
    exchange(outbox.data(), inbox.data());
    next = inbox.data();
    passed.assign(tables.size(), 0);
    for (int peer = 0; peer < ranks; ++peer)
      forEachTable(peer, next, [&](Table &table, size_t at, int offset) {
        int bytes =
            (table.receivedCounts[peer] = receivedCounts[at]) * table.rowBytes;
        std::memcpy(table.result + offset, next, bytes);
        return bytes;
      });
  }

private:
  /// `move` returns its bytes, which `next` then passes. Returns their sum.
  template <typename Move>
  int forEachTable(int peer, std::byte *&next, Move move) {
    const std::byte *start = next;
    for (size_t i = 0; i < tables.size(); ++i) {
      int bytes = move(tables[i], peer * tables.size() + i, passed[i]);
      passed[i] += bytes;
      next += bytes;
    }
    return next - start;
  }

  void exchange(const std::byte *from, std::byte *to) {
    MPI_Alltoallv(from, sent.sizes.data(), sent.starts.data(), MPI_BYTE, to,
                  received.sizes.data(), received.starts.data(), MPI_BYTE,
                  MPI_COMM_WORLD);
  }

  std::vector<Table> tables;
  int ranks;
  Extents sent, received;
  std::vector<int> counts, receivedCounts, passed;
  std::vector<std::byte> outbox, inbox;
};

/// What `call` leaves in all results.
std::vector<std::byte> resultsOf(const std::function<void()> &call,
                                 std::span<const CommfuseTensor> results) {
  for (const CommfuseTensor &result : results)
    std::memset(result.data, 0, TensorType::of(result).bytes());
  call();
  std::vector<std::byte> all;
  for (const CommfuseTensor &result : results) {
    auto *start = static_cast<std::byte *>(result.data);
    all.insert(all.end(), start, start + TensorType::of(result).bytes());
  }
  return all;
}

void compare(const MpiRank &self, const CommfuseSignature &function) {
  std::vector<CommfuseTensor> arguments(
      function.arguments, function.arguments + function.argumentCount);
  std::vector<CommfuseTensor> results(function.results,
                                      function.results + function.resultCount);
  if (arguments.size() != results.size() || arguments.size() % 2 != 0)
    fail(function.name, " must take and return rows and counts for each table");
  // As an allocator would place them. Whole pages would share the caches' sets.
  std::vector<std::vector<std::byte>> memory;
  for (std::vector<CommfuseTensor> *tensors : {&arguments, &results})
    for (CommfuseTensor &tensor : *tensors)
      tensor.data = memory.emplace_back(TensorType::of(tensor).bytes()).data();
  std::vector<Table> tables;
  for (size_t i = 0; i < arguments.size(); i += 2) {
    int rows = arguments[i].shape[0];
    std::seed_seq seed{i, static_cast<size_t>(self.index)};
    fillRandomly(TensorType::of(arguments[i]).element, seed, memory[i]);
    tables.push_back({memory[i].data(),
                      static_cast<std::byte *>(results[i].data),
                      static_cast<int *>(arguments[i + 1].data),
                      static_cast<int *>(results[i + 1].data),
                      static_cast<int>(memory[i].size() / rows),
                      TensorType::of(results[i]).bytes()});
    std::fill_n(tables.back().counts, self.size, rows / self.size);
  }

  WithMpi mpi(tables, self.size);
  std::vector<std::function<void()>> calls = {
      [&] { mpi.separately(); }, [&] { mpi.packed(); },
      [&] {
        check(commfuseCall(self.rank, function.name, arguments.data(),
                           arguments.size(), results.data(), results.size()));
      }};
  for (const std::function<void()> &call : calls)
    if (resultsOf(call, results) != resultsOf(calls.front(), results))
      fail("the results of ", function.name, " differ");
  calls.insert(calls.end() - 1, [&] {
    for (size_t i = 0; i < tables.size(); ++i)
      std::memcpy(tables[i].result, tables[i].input, memory[2 * i].size());
  });
  std::vector<Timing> timings = timeInTurns(calls);
  Timing peer = std::min(timings[0], timings[1],
                         [](Timing a, Timing b) { return a.ratio < b.ratio; });
  if (self.index == 0)
    std::printf(
        R"({"case": "%s", "peer_us": %g, "us": %g, "speed": %g, "memcpy_share": %g})"
        "\n",
        function.name, peer.microseconds, timings[3].microseconds, peer.ratio,
        timings[2].ratio);
}

void benchmark(const MpiRank &self) {
  for (const CommfuseSignature *function : self.functions)
    compare(self, *function);
}

} // namespace

int main(int argc, char **argv) { return runUnderMpi(argc, argv, benchmark); }
