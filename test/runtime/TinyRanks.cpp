//===- TinyRanks.cpp - Runs TinyProgram.c on threads ----------------------===//

#include "TinyRanks.h"

#include <cstring>
#include <gmock/gmock.h>
#include <thread>
#include <utility>

namespace commfuse::runtime {

std::string errorOf(CommfuseStatus status) {
  return status == COMMFUSE_OK ? "" : commfuseGetLastError();
}

void TinyRank::forEach(CommfuseDevice device,
                       const std::function<void(TinyRank &)> &body) {
  Meeting meeting;
  std::array<std::jthread, kTinyRanks> threads;
  for (int index = 0; index < kTinyRanks; ++index)
    threads[index] = std::jthread([&, index] {
      TinyRank rank(meeting, device, index);
      body(rank);
    });
}

TinyRank::TinyRank(Meeting &meeting, CommfuseDevice device, int index)
    : index(index), build(device == COMMFUSE_CPU ? "cpu" : "cuda"),
      meeting(meeting) {
  options.device = device;
  options.rank = index;
  options.allGather = allGather;
  options.allGatherContext = this;
}

TinyRank::~TinyRank() {
  EXPECT_EQ(destroy(), "");
  EXPECT_EQ(errorOf(commfuseDestroyContext(context)), "");
}

int32_t TinyRank::allGather(void *self, const void *own, void *all,
                            size_t bytes) {
  TinyRank &rank = *static_cast<TinyRank *>(self);
  rank.meeting.offers[rank.index] = own;
  rank.barrier();
  for (int peer = 0; peer < kTinyRanks; ++peer)
    std::memcpy(static_cast<char *>(all) + peer * bytes,
                rank.meeting.offers[peer], bytes);
  rank.barrier();
  return 0;
}

CommfuseTensor TinyRank::upload(const int64_t (&shape)[2],
                                std::vector<float> values) {
  size_t bytes = values.size() * sizeof(float);
  void *data = nullptr;
  EXPECT_EQ(errorOf(commfuseAllocate(handle, bytes, &data)), "");
  EXPECT_EQ(errorOf(commfuseCopyToDevice(handle, data, values.data(), bytes)),
            "");
  return {data, COMMFUSE_F32, 2, shape};
}

std::string TinyRank::createInContext() {
  if (!context)
    EXPECT_EQ(errorOf(commfuseCreateContext(kTinyRanks, &options, &context)),
              "");
  return create();
}

std::string TinyRank::create() {
  std::string path = TINY_PROGRAM_DIR "/tiny-" + build + ".so";
  CommfuseProgram *program;
  EXPECT_EQ(errorOf(commfuseOpenProgram(path.c_str(), &program)), "");
  std::string error =
      errorOf(context ? commfuseCreateRankInContext(context, program, &handle)
                      : commfuseCreateRank(program, &options, &handle));
  // A rank must not need the program to stay open.
  commfuseCloseProgram(program);
  if (!error.empty())
    return error;
  float own = index;
  arguments = {upload(shardShape, {own, 1, own + 0.25f, 1, own + 0.5f, 1}),
               upload(weightShape, {100, own})};
  results = {upload(resultShape, std::vector<float>(12, -1))};
  return "";
}

std::string TinyRank::call() {
  std::string error =
      errorOf(commfuseCall(handle, "project", arguments.data(),
                           arguments.size(), results.data(), results.size()));
  return error.empty() ? errorOf(commfuseWait(handle)) : error;
}

std::string TinyRank::destroy() {
  return errorOf(commfuseDestroyRank(std::exchange(handle, nullptr)));
}

void TinyRank::setBatch(int64_t batch) {
  shardShape[0] = batch;
  resultShape[0] = batch * kTinyRanks;
}

void TinyRank::expectRightResult() {
  ASSERT_EQ(call(), "");
  expectRightValues();
}

void TinyRank::expectRightValues() {
  std::vector<float> expected, values(resultShape[0]);
  for (int peer = 0; peer < kTinyRanks; ++peer)
    for (int row = 0; row < shardShape[0]; ++row)
      expected.push_back(100 * peer + 25 * row + index);
  ASSERT_EQ(errorOf(commfuseCopyToHost(handle, values.data(), results[0].data,
                                       values.size() * sizeof(float))),
            "");
  EXPECT_EQ(values, expected);
}

} // namespace commfuse::runtime
