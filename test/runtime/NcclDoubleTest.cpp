//===- NcclDoubleTest.cpp - Each rule that the NCCL double enforces -------===//

#include "Rig.h"

#include "core/Operands.h"
#include "sim/doubles/NcclDouble.h"

#include <gmock/gmock.h>

namespace commfuse::runtime::nccl {
namespace {

using enum Result;
using testing::ElementsAre;
using testing::HasSubstr;

/// Two connected ranks, driven from one thread. Each has a buffer that holds
/// {1, 2} times its rank plus one, and another of zeros.
class NcclDouble : public testing::Test {
protected:
  using Comms = std::array<Comm, 2>;

  explicit NcclDouble(const doubles::NcclModel &model = {})
      : api(doubles::startNccl(model)) {}

  void SetUp() override {
    comms = connect();
    for (int rank : {0, 1}) {
      inputs[rank] = toPointer(
          rig.upload(rank, std::vector{rank + 1.0f, 2 * (rank + 1.0f)}));
      outputs[rank] = toPointer(rig.upload(rank, std::vector<float>(4)));
    }
  }

  void TearDown() override {
    for (Comm comm : living)
      api.commAbort(comm);
  }

  Result on(int gpu, const std::function<Result()> &call) {
    Result result;
    rig.on(gpu, [&] { return result = call(), cu::Result::Success; });
    return result;
  }

  UniqueId makeId() {
    UniqueId id;
    api.getUniqueId(&id);
    return id;
  }

  Result join(int gpu, int ranks, UniqueId id, int rank,
              Config config = {.blocking = 0}) {
    Comm comm = nullptr;
    Result result =
        on(gpu, [&] { return api.commInit(&comm, ranks, id, rank, &config); });
    if (comm)
      living.push_back(comm);
    return result;
  }

  Comms connect() {
    UniqueId id = makeId();
    for (int rank : {0, 1})
      EXPECT_EQ(join(rank, 2, id, rank), InProgress);
    Comms joined = {living.end()[-2], living.end()[-1]};
    for (Comm comm : joined)
      EXPECT_EQ(poll(comm), Success);
    return joined;
  }

  Result poll(Comm comm) {
    Result state = InProgress;
    for (int attempt = 0; attempt < 10 && state == InProgress; ++attempt)
      api.commGetAsyncError(comm, &state);
    return state;
  }

  Result settle(int rank, Result started) {
    return started == InProgress ? poll(comms[rank]) : started;
  }

  Result startSum(int rank, size_t count = 2, DataType type = DataType::F32,
                  ReduceOp op = ReduceOp::Sum) {
    return api.allReduce(inputs[rank], outputs[rank], count, type, op,
                         comms[rank], rig.streams[rank]);
  }

  template <typename... Rest>
  Result sum(int rank, Rest... rest) {
    return settle(rank, startSum(rank, rest...));
  }

  Result send(int rank, int peer, size_t count = 2) {
    return settle(rank, api.send(inputs[rank], count, DataType::F32, peer,
                                 comms[rank], rig.streams[rank]));
  }

  Result receive(int rank, int peer, size_t count = 2) {
    return settle(rank, api.recv(outputs[rank], count, DataType::F32, peer,
                                 comms[rank], rig.streams[rank]));
  }

  std::vector<float> read(int rank) {
    return rig.download<float>(toAddress(outputs[rank]), 2);
  }

  void expectRefusal(Result actual, Result expected, const char *reason) {
    EXPECT_EQ(actual, expected);
    EXPECT_THAT(api.getLastError(nullptr), HasSubstr(reason));
  }

  sim::Rig rig{{.gpus = 2}};
  const Api &api;
  Comms comms;
  std::vector<Comm> living;
  void *inputs[2], *outputs[2];
};

TEST_F(NcclDouble, WorkReachesTheStreamOnlyOnceTheCallIsPolled) {
  EXPECT_EQ(startSum(0), InProgress);
  EXPECT_EQ(startSum(1), InProgress);
  EXPECT_EQ(rig.finish(), "");
  EXPECT_THAT(read(0), ElementsAre(0, 0));
  EXPECT_EQ(poll(comms[0]), Success);
  EXPECT_THAT(rig.finish(), HasSubstr("all-reduce of 2 f32"));
  EXPECT_EQ(poll(comms[1]), Success);
  EXPECT_EQ(rig.finish(), "");
  EXPECT_THAT(read(0), ElementsAre(3, 6));
}

TEST_F(NcclDouble, ACallMustBePolledBeforeTheNext) {
  startSum(0);
  expectRefusal(startSum(0), InvalidUsage, "must be polled to success");
}

TEST_F(NcclDouble, RanksMustAgreeOnTheCount) {
  sum(0);
  expectRefusal(sum(1, 1), InvalidUsage, "rank 1 calls all-reduce of 1 f32");
}

TEST_F(NcclDouble, RanksMustAgreeOnTheType) {
  sum(0);
  expectRefusal(sum(1, 2, DataType::I32), InvalidUsage, "of 2 i32");
}

TEST_F(NcclDouble, RanksMustAgreeOnTheReduction) {
  sum(0);
  expectRefusal(sum(1, 2, DataType::F32, ReduceOp::Max), InvalidUsage,
                "with reduction 2 where rank 0");
}

TEST_F(NcclDouble, RanksMustCallInOneOrder) {
  sum(0);
  Result started = api.allGather(inputs[1], outputs[1], 2, DataType::F32,
                                 comms[1], rig.streams[1]);
  expectRefusal(settle(1, started), InvalidUsage,
                "all-gather of 2 f32 where rank 0 calls all-reduce");
}

TEST_F(NcclDouble, TheOrderSpansCommunicators) {
  Comms second = connect();
  sum(0);
  comms = second;
  sum(0);
  expectRefusal(sum(1), InvalidUsage, "two communicators in different orders");
}

TEST_F(NcclDouble, OnlyAnInvalidArgumentLeavesACommunicatorUsable) {
  expectRefusal(send(0, 2), InvalidArgument, "no such peer");
  expectRefusal(sum(0, 2, DataType{99}), InvalidArgument, "unknown data type");
  expectRefusal(sum(0, 2, DataType::F32, ReduceOp{99}), InvalidArgument,
                "unknown reduction");
  void *input = std::exchange(inputs[0], nullptr);
  expectRefusal(sum(0), InvalidArgument, "a buffer is null");
  inputs[0] = input;
  EXPECT_EQ(sum(0), Success);

  expectRefusal(sum(1, 1), InvalidUsage, "where rank 0 calls");
  EXPECT_EQ(sum(1), InvalidUsage);
}

TEST_F(NcclDouble, ABufferThatIsTooShortFailsTheMachine) {
  sum(0, 3);
  sum(1, 3);
  EXPECT_THAT(rig.finish(), HasSubstr("out-of-bounds"));
}

TEST_F(NcclDouble, AnEmptyCollectiveIsDroppedButAnEmptyMessageIsNot) {
  EXPECT_EQ(sum(0, 0), Success);
  EXPECT_EQ(rig.finish(), "");
  EXPECT_EQ(send(0, 1, 0), Success);
  EXPECT_THAT(rig.finish(), HasSubstr("a message of 0 f32"));
}

TEST_F(NcclDouble, BothEndsOfAMessageMustAgree) {
  send(0, 1);
  expectRefusal(receive(1, 0, 1), InvalidUsage, "calls a message of 1 f32");
}

TEST_F(NcclDouble, AnExchangeWithoutAGroupHangs) {
  for (int rank : {0, 1}) {
    send(rank, 1 - rank);
    receive(rank, 1 - rank);
  }
  EXPECT_THAT(rig.finish(), HasSubstr("stuck"));
}

TEST_F(NcclDouble, AGroupStartsAtItsOutermostEnd) {
  for (int rank : {0, 1}) {
    api.groupStart();
    api.groupStart();
    send(rank, 1 - rank);
    receive(rank, 1 - rank);
    EXPECT_EQ(api.groupEnd(), Success);
    EXPECT_EQ(api.groupEnd(), InProgress);
    EXPECT_EQ(poll(comms[rank]), Success);
  }
  EXPECT_EQ(rig.finish(), "");
  EXPECT_THAT(read(0), ElementsAre(2, 4));
  EXPECT_THAT(read(1), ElementsAre(1, 2));
  expectRefusal(api.groupEnd(), InvalidUsage, "no group is open");
}

TEST_F(NcclDouble, ASendToOneselfNeedsItsReceive) {
  expectRefusal(send(0, 0), InvalidUsage, "needs its receive in the same");
}

TEST_F(NcclDouble, InitialisationCannotShareAGroupWithCommunication) {
  api.groupStart();
  send(0, 1);
  expectRefusal(join(0, 2, makeId(), 0), InvalidUsage, "cannot share a group");
  api.groupEnd();
}

TEST_F(NcclDouble, ChecksHowRanksJoin) {
  UniqueId id = makeId();
  expectRefusal(join(0, 2, {}, 0), InvalidArgument, "not from getUniqueId");
  expectRefusal(join(0, 2, id, 2), InvalidArgument, "no such rank");
  expectRefusal(join(0, 2, id, 0, {.magic = 0}), InvalidArgument,
                "not initialised");
  Comm comm;
  Config config{.blocking = 0};
  expectRefusal(api.commInit(&comm, 2, id, 0, &config), UnhandledCudaError,
                "no context is current");

  join(0, 2, id, 0);
  EXPECT_EQ(poll(living.back()), InProgress);
  expectRefusal(join(1, 3, id, 1), InvalidUsage, "disagree on the size");
  expectRefusal(join(1, 2, id, 0), InvalidUsage, "rank 0 joins twice");
  expectRefusal(join(0, 2, id, 1), InvalidUsage, "0 and 1 are on one GPU");
}

TEST_F(NcclDouble, DestroyNeedsFinalize) {
  expectRefusal(api.commDestroy(comms[0]), InvalidUsage, "finalize a");
}

TEST_F(NcclDouble, NothingFollowsFinalize) {
  for (Comm comm : comms)
    api.commFinalize(comm);
  EXPECT_EQ(poll(comms[0]), Success);
  expectRefusal(sum(0), InvalidUsage, "is finalized");
}

TEST_F(NcclDouble, AnAbortFreesTheStreamsAndFailsThePeers) {
  sum(0);
  api.commAbort(comms[1]);
  living.pop_back();
  EXPECT_EQ(rig.finish(), "");
  expectRefusal(poll(comms[0]), RemoteError, "rank 1 has aborted");
}

class NcclWindows : public NcclDouble {
protected:
  using NcclDouble::NcclDouble;

  void *allocate(int rank) {
    void *memory = nullptr;
    on(rank, [&] { return api.memAlloc(&memory, kWindowAlignment); });
    return memory;
  }

  Result addWindow(int rank, void *memory, int flags = kWindowSymmetric) {
    return api.windowRegister(comms[rank], memory, kWindowAlignment, &window,
                              flags);
  }

  Window window = nullptr;
  DeviceRequirements requirements;
  DeviceComm device;
};

TEST_F(NcclWindows, NeedMemoryFromNccl) {
  expectRefusal(addWindow(0, inputs[0]), InvalidArgument, "from memAlloc");
  expectRefusal(api.memFree(inputs[0]), InvalidArgument, "not from memAlloc");
  expectRefusal(api.windowDeregister(comms[0], window), InvalidArgument,
                "no such window");
}

TEST_F(NcclWindows, NeedOneOffsetOnAllRanks) {
  Window first[2];
  for (int rank : {0, 1})
    api.windowRegister(comms[rank], allocate(rank), kWindowAlignment,
                       &first[rank], 0);
  for (int rank : {0, 1})
    EXPECT_EQ(on(rank, [&] { return poll(comms[rank]); }), Success);
  // Only one of them frees the place of that window.
  api.windowDeregister(comms[0], first[0]);
  EXPECT_EQ(addWindow(0, allocate(0)), InProgress);
  expectRefusal(addWindow(1, allocate(1)), InvalidUsage, "bytes at offset");
}

struct NcclWithoutWindows : NcclWindows {
  NcclWithoutWindows() : NcclWindows({.symmetricMemory = false}) {}
};

TEST_F(NcclWithoutWindows, RegistersNothingAndOnlyTheProbeFails) {
  EXPECT_EQ(addWindow(0, allocate(0)), Success);
  EXPECT_EQ(window, nullptr);
  expectRefusal(api.devCommCreate(comms[0], &requirements, &device),
                InvalidUsage, "no symmetric memory");
}

struct NcclOnTwoNodes : NcclWindows {
  NcclOnTwoNodes() : NcclWindows({.ranksPerNode = 1}) {}
};

TEST_F(NcclOnTwoNodes, GivesNoWindows) {
  EXPECT_EQ(api.teamLsa(comms[0]).ranks, 1);
  expectRefusal(api.devCommCreate(comms[0], &requirements, &device),
                InvalidUsage, "no symmetric memory");
}

struct NcclWithoutMulticast : NcclWindows {
  NcclWithoutMulticast() : NcclWindows({.multicast = false}) {}
};

TEST_F(NcclWithoutMulticast, AskingForItSpoilsTheCommunicator) {
  requirements.multicast = true;
  for (Comm comm : comms)
    EXPECT_EQ(api.devCommCreate(comm, &requirements, &device), InProgress);
  expectRefusal(poll(comms[0]), InvalidArgument, "there is no multicast");
  EXPECT_EQ(sum(0), InvalidArgument);
}

struct NcclWithGetters : NcclWindows {
  NcclWithGetters() : NcclWindows({.version = makeVersion(2, 29, 2)}) {}
};

TEST_F(NcclWithGetters, WantsVersionedStructs) {
  expectRefusal(api.devCommCreate(comms[0], &requirements, &device),
                InvalidUsage, "carry a version");
  Properties properties{.magic = 0};
  expectRefusal(api.commQueryProperties(comms[1], &properties), InvalidUsage,
                "not initialised");
}

} // namespace
} // namespace commfuse::runtime::nccl
