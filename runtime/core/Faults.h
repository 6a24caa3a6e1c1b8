//===- Faults.h - Bad input to table ops ------------------------*- C++ -*-===//
//
// The host's side of the fault words and headers that TablesAbi.h defines.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_CORE_FAULTS_H
#define COMMFUSE_RUNTIME_CORE_FAULTS_H

#include "core/OpCall.h"

#include <cstring>

namespace commfuse::runtime {

/// The device is sound and idle after it, so its memory can still be read.
class BadInput : public Error {
public:
  using Error::Error;
};

inline uint64_t encodeFault(abi::Fault kind, const Op &op, uint64_t table,
                            uint64_t rank) {
  if (kind == abi::Fault::None)
    return 0;
  return static_cast<uint64_t>(kind) << abi::kFaultKindShift |
         static_cast<uint64_t>(op.index) << abi::kFaultOpShift |
         table << abi::kFaultTableShift | rank;
}

/// Throws BadInput unless `word` is zero.
void checkFault(uint64_t word, const Manifest &manifest);

/// Element `index` of an i32 or i64 tensor.
inline int64_t loadIndex(Address tensor, size_t bytes, size_t index) {
  return bytes == sizeof(int64_t) ? toPointer<int64_t>(tensor)[index]
                                  : toPointer<int32_t>(tensor)[index];
}

/// The headers of an exchange's members, which lie `stride` bytes apart. Member
/// 0's is in place `shift`, and the others follow it in a ring.
class Headers {
public:
  Headers(const Op &op, const Group &members, std::byte *start, size_t stride,
          size_t shift = 0)
      : op(op), members(members), start(start), stride(stride), shift(shift) {}

  std::byte *find(size_t member) const {
    size_t place = member + shift;
    return start +
           (place < members.size() ? place : place - members.size()) * stride;
  }

  abi::ExchangeHeader &of(size_t member) const {
    return *reinterpret_cast<abi::ExchangeHeader *>(find(member));
  }

  uint32_t &rows(size_t table, size_t sender, size_t receiver) const {
    return reinterpret_cast<uint32_t *>(&of(sender) +
                                        1)[table * members.size() + receiver];
  }

  /// What one member sends another of `part`.
  size_t bytes(const abi::ExchangePart &part, int64_t batch, size_t sender,
               size_t receiver) const {
    return bytesAt(part.row, batch) *
           (part.table == abi::kOneRowEach
                ? 1
                : rows(part.table, sender, receiver));
  }

  /// These give a fault word: of one member's own header, and of them all.
  uint64_t findFaultOf(size_t sender) const;
  uint64_t findFault() const;

private:
  const Op &op;
  const Group &members;
  std::byte *start;
  size_t stride, shift;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_FAULTS_H
