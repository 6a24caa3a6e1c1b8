//===- TwoNodeProgram.c - A program for two nodes of two GPUs -------------===//
//
// Two fused ops span the nodes, in four pieces each, and then a gather stays
// within them. The one kernel does nothing.
//
//===----------------------------------------------------------------------===//

#include <stdint.h>

#define QUOTE(...) #__VA_ARGS__
#define JSON(...) QUOTE(__VA_ARGS__)

// clang-format off
#define KERNEL \
  {"name": "idle", "grid": [1, 1, 1], "block": [32, 1, 1], "shared_bytes": 0}
#define TENSOR(rows) {"type": "f32", "shape": [rows, 2]}
#define FUSED \
  "groups": [[0, 1, 2, 3]], "kernel": KERNEL, \
  "gemms": [{"m": 4096, "n": 2, "k": 2, "input_type": "f32", \
             "result_type": "f32", "transposed": false, "bias": false}]

// NOLINTBEGIN(readability-identifier-naming)
const char commfuse_manifest[] = JSON({
  "abi_version": 1, "device": DEVICE, "ranks": 4, "target": "host",
  "plan_hash": PLAN_HASH, "host_cpu": "generic", "constants_bytes": 0,
  "functions": [{
    "name": "layer", "symbol": "layer", "scratch_bytes": 0,
    "arguments": [TENSOR(1024), TENSOR(2)],
    "results": [TENSOR(4096), TENSOR(1024)]}],
  "ops": [{
    "kind": "all_gather_gemm", "location": "nodes.mlir:1:1", FUSED,
    "returns_gathered": false, "acquire": KERNEL
  }, {
    "kind": "gemm_reduce_scatter", "location": "nodes.mlir:2:1", FUSED,
    "reduction": "sum", "collect": KERNEL
  }, {
    "kind": "all_gather", "location": "nodes.mlir:3:1",
    "groups": [[0, 1], [2, 3]], "type": "f32", "chunk_elements": 2,
    "peer": true, "channel": "exchange", "data_bytes": 16, "kernel": KERNEL}]});
// clang-format on

const char commfuse_source[] = "nodes";
const char commfuse_ptx[] = ".version 8.0\n.target sm_80\n.address_size 64\n"
                            ".visible .entry idle()\n{\nret;\n}\n";
// NOLINTEND(readability-identifier-naming)

int32_t layer(int32_t (*run)(void *, int32_t, const uint64_t *), void *context,
              const uint64_t *buffers, int64_t rank, int64_t batch) {
  return run(context, 0, buffers) ||
         run(context, 1, (uint64_t[]){buffers[2], buffers[1], buffers[3]}) ||
         run(context, 2, (uint64_t[]){buffers[0], buffers[2]});
}
