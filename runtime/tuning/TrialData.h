//===- TrialData.h - Synthetic operands for one op --------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TUNING_TRIALDATA_H
#define COMMFUSE_RUNTIME_TUNING_TRIALDATA_H

#include "tuning/Tuner.h"

namespace commfuse::runtime {

/// All values are -1, 0 or 1, so that sums in f32 are exact in any order.
class TrialData {
public:
  TrialData(const Op &op, int rank, Device &device, const TrialRunner &runner);
  TrialData(const TrialData &) = delete;
  ~TrialData();

  /// Throws if the device has no room.
  void allocate();
  /// It is good until the runner recovers.
  OpCall makeCall(size_t batch);

  /// Gives the first operand one of several sets of values, and spoils the
  /// results.
  void reset(size_t batch, unsigned set);
  /// Takes the results for the right ones.
  void keepResults(size_t batch);
  /// Empty if the results agree with those.
  std::string findDifference(size_t batch) const;

private:
  Address locate(size_t operand) const;
  size_t countBytes(size_t operand, size_t batch) const;
  void repeat(std::vector<std::byte> period, size_t operand, size_t batch);
  void fill(size_t operand, size_t batch, unsigned set);

  const Op &op;
  const std::vector<schema::TrialOperand> &operands;
  unsigned rank;
  Device &device;
  const TrialRunner &runner;
  /// Zero for an operand in the scratch arena.
  std::vector<Address> allocations;
  std::vector<uint64_t> addresses;
  std::vector<std::vector<std::byte>> expected;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_TUNING_TRIALDATA_H
