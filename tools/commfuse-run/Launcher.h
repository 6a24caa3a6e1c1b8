//===- Launcher.h - The job of mpirun or torchrun ---------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_LAUNCHER_H
#define COMMFUSE_TOOLS_RUN_LAUNCHER_H

#include "Participant.h"

#include <optional>

namespace commfuse::run {

/// One of the processes that a launcher has started.
class Worker : public Participant {
public:
  using Participant::Participant;

  /// Each of the first `readers` ranks gets every rank's bytes.
  virtual void gather(const void *own, void *all, size_t bytes,
                      int readers) = 0;
  void allGather(const void *own, void *all, size_t bytes) final {
    gather(own, all, bytes, ranks);
  }
  /// Collective, and only after success.
  virtual void leave() {}
};

/// What the environment says about this process's place.
struct Launcher {
  enum class Kind { Torchrun, OpenMpi, Mpich };

  /// Empty unless this is one of several processes.
  static std::optional<Launcher> find();

  const char *name() const {
    return kind == Kind::Torchrun ? "torchrun" : "mpirun";
  }
  /// Collective. A process that has joined must not fork.
  std::unique_ptr<Worker> join() const;

  Kind kind;
  int rank, ranks;
  /// Among those of this machine.
  int localRank;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_LAUNCHER_H
