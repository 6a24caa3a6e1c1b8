//===- Warp.h - Runs the 32 threads of a warp -------------------*- C++ -*-===//
//
// Lanes at the same instruction run together, as a path. The path earliest in
// the code goes first, which makes paths meet again; one that waits lets the
// others run, as independent thread scheduling demands.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_WARP_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_WARP_H

#include "core/Error.h"
#include "sim/isa/Kernel.h"
#include "sim/machine/Accumulators.h"
#include "sim/machine/AsyncCopies.h"
#include "sim/machine/SpinDetector.h"

namespace commfuse::runtime::sim {

class Block;

struct Thread {
  ThreadOrder order;
  CopyGroups copies, bulkCopies;
};

class Warp {
public:
  Warp(Block &block, unsigned index);

  Step step();

  Lanes &operator[](Reg reg) { return registers[reg]; }
  LaneMask evaluate(const Predicate &predicate) const;
  std::span<std::byte> localMemory(unsigned lane);

  LaneMask liveLanes() const { return live; }
  const Instruction &instruction() const { return *current; }

  /// An access by `lanes` at the current instruction.
  Access accessBy(LaneMask lanes, Effect effect = Effect::Read) const;

  /// Counts the current instruction's request, in which each lane moves
  /// `bytes`.
  void countRequest(const Places &places, LaneMask lanes, unsigned bytes,
                    Effect effect) const;

  template <typename... Parts>
  [[noreturn]] void fault(unsigned lane, const Parts &...parts) const {
    fail(parts..., "\n  in ", current->opcode, " by ",
         world.identify(accessBy(maskOf(lane))));
  }

  void requireAllLanes(LaneMask lanes) const {
    if (lanes != kAllLanes)
      fault(firstLane(lanes), "all 32 threads of the warp must take part");
  }

  /// All that any of `lanes` knows.
  Clock knowledgeOf(LaneMask lanes) const;
  /// The fewest facts that cover what `lanes` have done so far.
  std::vector<Fact> factsAbout(LaneMask lanes,
                               Guarantee guarantee = Ordered) const;
  /// All that precedes this point in any of `lanes`.
  Clock pastOf(LaneMask lanes) const;
  /// `clock` must hold all that these lanes knew before.
  void learn(LaneMask lanes, const Clock &clock);

  /// Applies `fn` once for each run of lanes that share a clock.
  template <typename Fn>
  void updateKnowledge(LaneMask lanes, Fn &&fn) {
    std::optional<Clock> before;
    Clock after;
    forEachLane(lanes, [&](unsigned lane) {
      Clock &known = threads[lane].order.known;
      if (!before || !known.isSameAs(*before)) {
        before = after = known;
        fn(after);
      }
      known = after;
    });
  }

  /// Stops the warp after this instruction, until it is resumed.
  void suspend() { suspended = true; }
  void resume() { suspended = false; }
  /// The same until `attempt` succeeds. `purpose` goes in reports.
  void suspendUntil(std::function<bool()> attempt, std::string purpose);

  void notePoll(const Place &place, unsigned bytes) {
    spin.notePoll(place, bytes);
  }
  void noteEffect() { spin.noteEffect(); }

  bool waitsOnOutside() const;
  void describeWaits(std::ostream &out) const;

  Block &block;
  World &world;
  const unsigned index;
  const Agent agent;
  std::array<Thread, kWarpSize> threads;
  Accumulators accumulators;
  /// Of each thread, as setmaxnreg has left it.
  unsigned ownedRegisters;
  /// How often it has done each half of barrier.cluster.
  unsigned clusterArrivals = 0, clusterWaits = 0;

private:
  struct Path {
    enum State { Ready, Gathering, Spinning, Yielding };

    uint32_t pc = 0;
    LaneMask lanes = 0;
    State state = Ready;
    std::vector<Poll> polls;
  };

  void wakePaths();
  void mergePaths();
  Path *choosePath();

  void execute(Path &path);
  void perform(LaneMask lanes);
  void branch(Path &path, LaneMask taken);
  void exit(Path &path, LaneMask lanes);
  void gather(Path &path, LaneMask lanes);
  /// Sends the lanes of `path` that are not in `kept` on to the next
  /// instruction. Returns the path of those kept.
  Path &split(Path &path, LaneMask kept);

  const Kernel &kernel;
  std::vector<Lanes> registers;
  std::vector<std::byte> local;
  std::vector<Path> paths;
  const Instruction *current;
  const LaneMask launched;
  LaneMask live;
  bool suspended = false;
  std::function<bool()> retry;
  std::string retryPurpose;
  SpinDetector spin;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_WARP_H
