//===- ClusterTest.cpp - Blocks that reach into each other ----------------===//

#include "Snippet.h"

#include "core/Error.h"

namespace commfuse::runtime::sim {
namespace {

const std::string pairOfBlocks = ".reqnctapercluster 2";
const std::string syncCluster = "barrier.cluster.arrive; barrier.cluster.wait;";

/// %r7 is the other block's %s, and %p3 holds in block 0.
const std::string findPeer = R"(
  mov.u32 %r6, %cluster_ctarank; setp.eq.u32 %p3, %r6, 0; xor.b32 %r6, %r6, 1;
  mapa.shared::cluster.u32 %r7, %s, %r6;)";

void expectOfPair(const std::string &body,
                  const testing::Matcher<std::string> &matcher) {
  expectAlways(findPeer + body, threads(1, 2), matcher, pairOfBlocks);
}

TEST(Cluster, BarrierOrdersItsBlocks) {
  std::string body = "st.shared.u32 [%s], 1;" + syncCluster +
                     "ld.shared::cluster.u32 %r0, [%r7];" + syncCluster;
  expectOfPair(body, "");
  expectOfPair(replaced(body, "arrive; barrier.cluster.wait",
                        "arrive.aligned; barrier.cluster.wait.aligned"),
               "");
  expectOfPair(replaced(body, "arrive", "arrive.relaxed"), race);
}

TEST(Cluster, BarrierMisuseIsReported) {
  expectOfPair("barrier.cluster.wait;",
               mentions("deadlock", "for the rest of its cluster"));
  expectOfPair("barrier.cluster.arrive; barrier.cluster.arrive;",
               mentions("second arrival"));
}

TEST(Cluster, ScopeReachesOnlyItsBlocks) {
  auto message = [](const char *reader) {
    return concat("setp.eq.u32 %p0, %block, 0; @%p0 st.global.u32 [%a], 7; "
                  "@%p0 st.release.cluster.u32 [%b], 1;"
                  "setp.ne.u32 %p0, %block, ",
                  reader, "; @%p0 ret;", spinOn("%b", "ld.acquire.cluster"),
                  "ld.global.u32 %r0, [%a];");
  };
  expectAlways(message("1"), threads(1, 4), "", pairOfBlocks);
  expectAlways(message("2"), threads(1, 4), race, pairOfBlocks);
}

TEST(Cluster, RemoteAddressesAreChecked) {
  std::string read = "ld.shared::cluster.u32 %r0, [%r7];";
  expectOfPair("@%p3 ret;" + syncCluster + read,
               mentions("block 0 of the cluster, which has exited"));
  expectOfPair("ld.shared.u32 %r0, [%r7];", mentions("needs .shared::cluster"));
  expectOfPair("mapa.shared::cluster.u32 %r7, %s, 2;" + read,
               mentions("has only 2 blocks"));
}

const std::string sharedMBarriers = R"(
  mbarrier.init.shared.b64 [%s], 1; mbarrier.init.shared.b64 [%s+8], 1;
  fence.mbarrier_init.release.cluster;
  barrier.cluster.arrive.relaxed; barrier.cluster.wait;)";
const std::string arriveAtPeer =
    "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r7];";

TEST(Cluster, RemoteArrivalNeedsClusterScopeToPassData) {
  std::string body = sharedMBarriers + "@%p3 st.global.u32 [%a], 7; @%p3 " +
                     arriveAtPeer + "@%p3 ret;" +
                     awaitPhase("%s", 0, ".acquire.cluster") +
                     "ld.global.u32 %r0, [%a];";
  expectOfPair(body, "");
  expectOfPair(replaced(body, "arrive.release.cluster", "arrive.release.cta"),
               race);
  expectOfPair(replaced(body, "acquire.cluster", "acquire.cta"), race);
  expectOfPair(replaced(body, "fence.mbarrier_init.release.cluster;"), race);
}

TEST(Cluster, BlockMustOutliveArrivalsFromItsPeer) {
  std::string body = sharedMBarriers + arriveAtPeer;
  expectOfPair(body + awaitPhase("%s"), "");
  expectOfPair(body + syncCluster, "");
  expectOfPair(body, testing::AnyOf(mentions("could exit before an arrival"),
                                    mentions("has exited")));
}

TEST(Cluster, RemoteArrivalCanCountForSeveral) {
  std::string body = initMBarrier("%s", 3) + syncCluster + R"(
    cvt.u64.u32 %d0, %s; mapa.shared::cluster.u64 %d0, %d0, %r6;
    mbarrier.arrive.shared::cluster.b64 _, [%d0], 3;)" +
                     awaitPhase("%s");
  expectOfPair(body, "");
  expectOfPair(replaced(body, "[%d0], 3", "[%d0], 2"),
               mentions("deadlock", "lacks 1 of 3 arrivals"));
}

TEST(Cluster, OnlyTheOwnerWaitsAtAnMBarrier) {
  expectOfPair(
      sharedMBarriers +
          "mbarrier.test_wait.parity.shared::cluster.b64 %p0, [%r7], 0;",
      mentions("block's own shared memory"));
}

/// Block 0 loads for both, twice into one place. In between, block 1 does `use`
/// and hands the place back at block scope.
std::string multicastTwice(const std::string &use) {
  std::string load = R"(
    mbarrier.arrive.expect_tx.shared.b64 _, [%s+8], 16;
    @%p3 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [%s+128], [%a], 16, [%s+8], 3;)";
  return sharedMBarriers + load + awaitPhase("%s+8") + "@%p3 bra await;" + use +
         "mbarrier.arrive.shared::cluster.b64 _, [%r7]; bra reload; await:" +
         awaitPhase("%s") + "reload:" + load + awaitPhase("%s+8", 1);
}

TEST(Cluster, FinishedAsyncWorkNeedsNoScope) {
  expectOfPair(multicastTwice(""), "");
  expectOfPair(multicastTwice("ld.shared.u32 %r0, [%s+128];"), race);
}

TEST(Cluster, ReportNamesTheBlockThatIssuedAMulticast) {
  expectOfPair(
      replaced(multicastTwice(""), "await:" + awaitPhase("%s"), "await:"),
      testing::AllOf(race, testing::Not(mentions("block (1,0,0)"))));
}

TEST(Cluster, IsResidentAsAWhole) {
  auto report = [](int multiprocessors, unsigned blocks) {
    Bench bench({.multiprocessors = multiprocessors});
    bench.directives = pairOfBlocks;
    return bench.run(syncCluster, {{blocks, 1, 1}, {1, 1, 1}, 200 * 1024});
  };
  EXPECT_EQ(report(3, 6), "");
  EXPECT_THAT(report(1, 2), mentions("2 of 2 blocks wait for room"));
  EXPECT_THAT(errorOf([&] { report(4, 3); }),
              mentions("does not divide into clusters of 2"));
}

} // namespace

} // namespace commfuse::runtime::sim
