//===- MBarrierTest.cpp - The phases and order of mbarriers ---------------===//

#include "Snippet.h"

namespace commfuse::runtime::sim {
namespace {

/// Warp 1 writes a word for each of its threads; warp 0 reads one of them.
std::string handOver(const std::string &arrive, const std::string &wait) {
  return initMBarrier("%s", 32) + R"(
    setp.lt.u32 %p0, %t, 32; @%p0 bra reader;
    mad.lo.u32 %r0, %t, 4, %s; st.shared.u32 [%r0], %t;)" +
         arrive + "ret; reader:" + wait + "ld.shared.u32 %r1, [%s+200];";
}

const std::string arrival = "mbarrier.arrive.shared.b64 _, [%s];";

TEST(MBarrier, PhaseOrdersArrivalsBeforeWaits) {
  expectAlways(handOver(arrival, awaitPhase("%s")), threads(64), "");
  expectAlways(handOver(arrival, ""), threads(64), race);
}

TEST(MBarrier, WrongParityPassesEarlyOrHangs) {
  expectAlways(handOver(arrival, awaitPhase("%s", 1)), threads(64),
               testing::AnyOf(race, mentions("deadlock")));
}

TEST(MBarrier, RelaxedFormsNeedFences) {
  std::string arrive = "mbarrier.arrive.relaxed.cta.shared.b64 _, [%s];",
              wait = awaitPhase("%s", 0, ".relaxed.cta"),
              fence = "fence.acq_rel.cta;";
  expectAlways(handOver(fence + arrive, wait + fence), threads(64), "");
  expectAlways(handOver(arrive, wait + fence), threads(64), race);
  expectAlways(handOver(fence + arrive, wait), threads(64), race);
}

TEST(MBarrier, MissingArrivalIsADeadlock) {
  expectAlways(
      initMBarrier("%s+8", 3) + "mbarrier.arrive.shared.b64 _, [%s+8];\n" +
          awaitPhase("%s+8"),
      threads(2),
      mentions("deadlock",
               "PTX line 4, rank 0, block (0,0,0), thread (0,0,0) spins on",
               "the mbarrier at shared address 0x408",
               "lacks 1 of 3 arrivals"));
}

TEST(MBarrier, UseMustFollowInitialization) {
  expectAlways(arrival, threads(1), mentions("no initialized mbarrier"));
  expectAlways(initMBarrier("%s", 1) + "mbarrier.inval.shared.b64 [%s];" +
                   arrival,
               threads(1), mentions("no initialized mbarrier"));
  expectAlways(initMBarrier("%s", 1) + "st.shared.u32 [%s], 0;" + arrival,
               threads(1), mentions("no initialized mbarrier"));
  expectAlways(replaced(initMBarrier("%s", 32), "bar.sync 0;") + arrival,
               threads(32), race);
}

TEST(MBarrier, CountsHaveLimits) {
  expectAlways(initMBarrier("%s", 0), threads(1),
               mentions("count must be 1 to"));
  expectAlways(initMBarrier("%s", 1 << 20), threads(1),
               mentions("count must be 1 to"));
  expectAlways(initMBarrier("%s", 1) + "mbarrier.arrive.shared.b64 _, [%s], 2;",
               threads(1), mentions("too many arrivals"));
  expectAlways(initMBarrier("%s", 1) +
                   "mbarrier.expect_tx.shared.b64 [%s], 1048576;",
               threads(1), mentions("at most 1048575 bytes"));
  expectAlways(initMBarrier("%s", 1) + awaitPhase("%s", 2), threads(1),
               mentions("parity must be 0 or 1"));
}

TEST(MBarrier, EachPhaseMustBeAwaitedBeforeTheNext) {
  std::string first = initMBarrier("%s", 1) + arrival;
  expectAlways(first + awaitPhase("%s") + arrival, threads(1), "");
  expectAlways(first + arrival, threads(1),
               mentions("no thread has waited for the previous phase"));
}

TEST(MBarrier, StateIsGoodForTwoPhases) {
  std::string test = "mbarrier.test_wait.shared.b64 %p0, [%s], %d0;";
  std::string body = initMBarrier("%s", 2) +
                     "mbarrier.arrive.shared.b64 %d0, [%s];" + test +
                     "@%p0 trap;" + arrival + test + "@!%p0 trap;";
  expectAlways(body, threads(1), "");
  expectAlways(body + arrival + arrival + test, threads(1),
               mentions("current or the previous phase"));
}

TEST(MBarrier, MustBeAlignedAndShared) {
  expectAlways(initMBarrier("%s+4", 1), threads(1), mentions("misaligned"));
  expectAlways("mbarrier.init.b64 [%a], 1;", threads(1),
               mentions("must be in shared memory"));
}

} // namespace

} // namespace commfuse::runtime::sim
