//===- Embeddings.cpp - Lookups and updates on the CPU --------------------===//

#include "cpu/Embeddings.h"

#include "core/Faults.h"
#include "cpu/Vectorized.h"

#include <algorithm>

namespace commfuse::runtime::cpu {
namespace {

using abi::Fault;

/// The ids and lengths of one table.
struct Bags {
  int64_t length(size_t bag) const {
    return loadIndex(lengths, table.lengthBytes, bag);
  }
  uint64_t id(size_t place) const {
    return loadIndex(ids, table.idBytes, place);
  }

  Fault check() const {
    uint64_t used = 0;
    for (size_t bag = 0; bag < table.bags; ++bag) {
      if (length(bag) < 0)
        return Fault::NegativeLength;
      used += std::min<int64_t>(length(bag), abi::kTooMany);
    }
    if (used > table.ids)
      return Fault::TooLong;
    for (size_t place = 0; place < used; ++place)
      if (id(place) >= table.rows)
        return Fault::BadId;
    return Fault::None;
  }

  /// Visits this rank's rows of the bag at `place`, and moves that past it.
  template <typename Visit>
  void forEachRow(Address rows, size_t bag, size_t &place, Visit visit) const {
    // Rows are far apart, so each is a cache miss that is best started early.
    constexpr size_t kAhead = 8, kLineBytes = 64, kMostLines = 8;
    for (size_t end = place + length(bag); place < end; ++place) {
      uint64_t coming = id(std::min(place + kAhead, table.ids - 1));
      if (uint64_t row = coming - table.firstRow; row < table.ownRows)
        for (size_t at = 0;
             at < std::min(table.rowBytes, kMostLines * kLineBytes);
             at += kLineBytes)
          __builtin_prefetch(toPointer(rows + row * table.rowBytes + at));
      if (uint64_t row = id(place) - table.firstRow; row < table.ownRows)
        visit(rows + row * table.rowBytes);
    }
  }

  float divisor(size_t bag) const {
    return table.isMean ? std::max<int64_t>(length(bag), 1) : 1;
  }

  const abi::EmbeddingTable &table;
  Address ids, lengths;
};

template <typename T>
void lookUp(const Bags &bags, Address rows, T *pooled, float *sum) {
  size_t columns = bags.table.rowBytes / sizeof(T);
  for (size_t bag = 0, place = 0; bag < bags.table.bags; ++bag) {
    std::fill_n(sum, columns, 0.0F);
    bags.forEachRow(rows, bag, place, [&](Address row) {
      for (size_t i = 0; i < columns; ++i)
        sum[i] += static_cast<float>(toPointer<T>(row)[i]);
    });
    float divisor = bags.divisor(bag);
    for (size_t i = 0; i < columns; ++i)
      *pooled++ = static_cast<T>(divisor == 1 ? sum[i] : sum[i] / divisor);
  }
}

template <typename T>
void update(const Bags &bags, Address rows, const T *gradient, float rate) {
  size_t columns = bags.table.rowBytes / sizeof(T);
  for (size_t bag = 0, place = 0; bag < bags.table.bags; ++bag) {
    float scale = rate / bags.divisor(bag);
    bags.forEachRow(rows, bag, place, [&](Address address) {
      T *row = toPointer<T>(address);
      for (size_t i = 0; i < columns; ++i) {
        float step = scale * static_cast<float>(gradient[i]);
        row[i] = static_cast<T>(static_cast<float>(row[i]) - step);
      }
    });
    gradient += columns;
  }
}

template <typename Fn>
void withTableType(const abi::EmbeddingTable &table, Fn fn) {
  withElementType(static_cast<ElementType>(table.type), [&]<typename T>(T) {
    if constexpr (!std::is_integral_v<T> && sizeof(T) <= sizeof(float))
      runVectorized([&] { fn(T{}); });
  });
}

class EmbeddingOp {
public:
  EmbeddingOp(const Op &op, int rank, uint64_t &fault)
      : rank(rank), fault(fault) {
    int member = Membership(op.shards, rank).index;
    for (const EmbeddingSpec &spec : op.embeddings) {
      tables.push_back(spec.describeFor(member));
      sum.resize(std::max(sum.size(), spec.common.rowBytes / sizeof(Float16)));
    }
  }

  void operator()(const OpCall &call) {
    for (size_t index = 0; index < tables.size(); ++index)
      (call.op.kind == OpKind::EmbeddingUpdate) ? runUpdate(call, index)
                                                : runLookup(call, index);
  }

private:
  /// Of an index it does only the check: an update walks the bags again.
  void runLookup(const OpCall &call, size_t index) {
    Bags bags{tables[index], call.peek(3 * index + 1),
              call.peek(3 * index + 2)};
    Fault found = bags.check();
    fault = std::max(fault, encodeFault(found, call.op, index, rank));
    if (call.op.kind == OpKind::EmbeddingIndex)
      return;
    Address pooled = call.peek(3 * tables.size() + index);
    if (found != Fault::None) {
      std::fill_n(toPointer(pooled), bags.table.bags * bags.table.rowBytes,
                  std::byte{});
      return;
    }
    withTableType(bags.table, [&]<typename T>(T) {
      lookUp(bags, call.peek(3 * index), toPointer<T>(pooled), sum.data());
    });
  }

  void runUpdate(const OpCall &call, size_t index) {
    if (fault != 0)
      return;
    Bags bags{tables[index], call.peek(3 * index), call.peek(3 * index + 1)};
    size_t rest = 3 * tables.size();
    withTableType(bags.table, [&]<typename T>(T) {
      update(bags, call.peek(rest + 2 + index),
             toPointer<T>(call.peek(3 * index + 2)),
             *toPointer<float>(call.peek(rest + 1)));
    });
  }

  int rank;
  uint64_t &fault;
  std::vector<abi::EmbeddingTable> tables;
  std::vector<float> sum;
};

} // namespace

PreparedOp prepareEmbeddings(const Op &op, int rank, uint64_t &fault) {
  return EmbeddingOp(op, rank, fault);
}

} // namespace commfuse::runtime::cpu
