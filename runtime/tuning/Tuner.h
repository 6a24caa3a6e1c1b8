//===- Tuner.h - Checks and times an op's candidates ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TUNING_TUNER_H
#define COMMFUSE_RUNTIME_TUNING_TUNER_H

#include "core/Device.h"
#include "core/Verdict.h"

#include <nlohmann/json.hpp>

namespace commfuse::runtime {

/// A candidate has failed in a way that need not end the rank.
class TrialFailure : public Error {
public:
  using Error::Error;
};

/// What a device does for the tuner. All ranks call each method together.
class TrialRunner {
public:
  virtual ~TrialRunner() = default;

  virtual bool canRun(const Op &op, const schema::Alternative &alternative) = 0;
  /// The hardware and the libraries that the op's times depend on.
  virtual std::string describeMachine(const Op &op) = 0;
  /// False where times say nothing about a real machine.
  virtual bool measuresTime() const { return true; }

  /// Makes the candidates of the pending verdicts, and their references, ready.
  virtual void beginTrials(const Verdicts &) {}
  virtual Address getScratch() const = 0;
  /// Makes that many calls, and returns the microseconds of one. Throws
  /// TrialFailure if their kernels fail, or wait for longer than `patience`.
  virtual double run(const schema::Alternative &alternative, const OpCall &call,
                     int calls, Milliseconds patience) = 0;
  /// Follows a failed check on any rank. Throws if the device is lost.
  virtual void recover() {}
};

/// The name and size of the shared library that holds `function`.
std::string identifyLibrary(const void *function);

struct Tuning {
  Verdicts verdicts;
  /// For commfuseGetReport. Null if no op was tuned.
  nlohmann::json report;
};

bool wantsTuning(const Manifest &manifest, const CommfuseRankOptions &options);

/// Collective. All ranks get the same verdicts.
Tuning tune(const RankSetup &setup, Device &device, TrialRunner &runner);

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_TUNING_TUNER_H
