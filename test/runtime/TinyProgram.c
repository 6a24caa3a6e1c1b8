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
#define KERNEL \
  {"name": "idle", "grid": [1, 1, 1], "block": [32, 1, 1], "shared_bytes": 0}

// No function runs this. It only makes the ranks look for multicast.
#ifdef WANTS_MULTICAST
#define LAST_OP , { \
  "kind": "all_reduce", "location": "tiny.mlir:2:1", \
  "groups": [[3, 2, 1, 0]], \
  "type": "f32", "chunk_elements": 4, "parts": [4], "reduction": "sum", \
  "algorithm": "multimem", "peer": true, "channel": "sums", "data_bytes": 16, \
  "kernel": KERNEL, "without_multicast": KERNEL}
#else
#define LAST_OP
#endif

// NOLINTBEGIN(readability-identifier-naming)
const char commfuse_manifest[] = JSON({
  "abi_version": 1, "device": DEVICE, "ranks": 4, "target": "host",
  "plan_hash": PLAN_HASH, "host_cpu": "generic", "constants_bytes": 0,
  "functions": [{
    "name": "project", "symbol": "project", "scratch_bytes": 0, "max_batch": 3,
    "arguments": [{"type": "f32", "shape": [3, 2], "batch_dim": 0},
                  {"type": "f32", "shape": [2, 1]}],
    "results": [{"type": "f32", "shape": [12, 1], "batch_dim": 0}]}],
  "ops": [{
    "kind": "all_gather_gemm", "location": "tiny.mlir:1:1", "max_batch": 3,
    "groups": [[0, 1, 2, 3]], "returns_gathered": false, "acquire": KERNEL,
    "gemms": [{"m": 12, "n": 1, "k": 2, "input_type": "f32",
               "result_type": "f32", "transposed": false, "bias": false}],
    "kernel": KERNEL} LAST_OP]});
// clang-format on

const char commfuse_source[] = "tiny";
const char commfuse_ptx[] = ".version 8.0\n.target sm_80\n.address_size 64\n"
                            ".visible .entry idle()\n{\nret;\n}\n";
// NOLINTEND(readability-identifier-naming)

int32_t project(int32_t (*run)(void *, int32_t, const uint64_t *),
                void *context, const uint64_t *buffers, int64_t rank,
                int64_t batch) {
  return run(context, 0, buffers);
}
