//===- TinyProgram.c - A program for the runtime's unit tests -------------===//
//
// Four ranks gather their shards, which have two columns and a row for each of
// up to three in a batch, and multiply them by a 2x1 weight. The kernels do
// nothing, so on a GPU only the libraries give the right result.
//
//===----------------------------------------------------------------------===//

#include <stdint.h>

#define QUOTE(...) #__VA_ARGS__
#define JSON(...) QUOTE(__VA_ARGS__)

// clang-format off
#define IDLE_OVER(channel) { \
  "name": "kernel", "symbol": "idle", "max_batch": 3, "channel": channel, \
  "steps": [{"kind": "dispatch", "residency": "spinning", "operands": 1, \
             "kernel": {"name": "idle", "blocks": 1, "threads": 32}}]}
#define CHANNEL(name, multicast) \
  {"transport": "peer", "name": name, "bytes": 96, "multicast": multicast}

// No function runs this. It only makes the ranks look for multicast.
#ifdef WANTS_MULTICAST
#define LAST_SCHEDULE , { \
  "name": "all_reduce", "category": "communication", "groups": [[3, 2, 1, 0]], \
  "alternatives": [IDLE_OVER(CHANNEL("multimem", true)), \
                   IDLE_OVER(CHANNEL("two_shot", false)), { \
    "name": "library", "symbol": "idle", "steps": [{ \
      "kind": "collective", "pattern": "all_reduce", "type": "f32", \
      "parts": [4], "operands": 3}]}]}
#define LAST_OP , {"schedule": 1, "location": "tiny.mlir:2:1"}
#else
#define LAST_SCHEDULE
#define LAST_OP
#endif

// NOLINTBEGIN(readability-identifier-naming)
const char commfuse_manifest[] = JSON({
  "abi_version": 2, "device": DEVICE, "ranks": 4, "target": "host",
  "plan_hash": PLAN_HASH, "host_cpu": "generic", "ptx_arch": "sm_80",
  "constants_bytes": 0,
  "functions": [{
    "name": "project", "symbol": "project", "scratch_bytes": 0, "max_batch": 3,
    "arguments": [{"type": "f32", "shape": [3, 2], "batch_dim": 0},
                  {"type": "f32", "shape": [2, 1]}],
    "results": [{"type": "f32", "shape": [12, 1], "batch_dim": 0}]}],
  "schedules": [{
    "name": "all_gather_gemm", "category": "fused", "max_batch": 3,
    "groups": [[0, 1, 2, 3]],
    "alternatives": [IDLE_OVER(CHANNEL("all_gather_gemm", false)), {
      "name": "sequence", "symbol": "sequence", "max_batch": 3,
      "staging_bytes": 96, "steps": [{
        "kind": "collective", "pattern": "all_gather", "type": "f32",
        "parts": [6], "operands": 3
      }, {
        "kind": "gemm", "max_rows": 12, "n": 1, "k": 2, "input_type": "f32",
        "result_type": "f32", "alignment": 16, "operands": 4}]}]} LAST_SCHEDULE],
  "ops": [{"schedule": 0, "location": "tiny.mlir:1:1"} LAST_OP]});
// clang-format on

const char commfuse_source[] = "tiny";
const char commfuse_ptx[] = ".version 8.0\n.target sm_80\n.address_size 64\n"
                            ".visible .entry idle()\n{\nret;\n}\n";
// NOLINTEND(readability-identifier-naming)

typedef uint64_t (*RunStep)(void *, int32_t, const uint64_t *);

void idle(RunStep run, void *context, const uint64_t *tensors,
          const uint64_t *frame) {
  run(context, 0, (uint64_t[]){1});
}

void sequence(RunStep run, void *context, const uint64_t *tensors,
              const uint64_t *frame) {
  uint64_t batch = frame[0], staging = frame[4];
  run(context, 0, (uint64_t[]){tensors[0], staging, 2 * batch});
  run(context, 1, (uint64_t[]){4 * batch, staging, tensors[1], tensors[2]});
}

int32_t project(int32_t (*run)(void *, int32_t, const uint64_t *),
                void *context, const uint64_t *buffers, int64_t rank,
                int64_t batch) {
  return run(context, 0, buffers);
}
