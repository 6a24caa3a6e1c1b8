// Runs a compiled sum.mlir with a thread for each GPU, and with the caller's
// buffers, streams and NCCL communicators.

#include <commfuse-rt/Runtime.h>
#include <cuda_runtime.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_GPUS = 8 };

static CommfuseProgram *program;
static ncclComm_t communicators[MAX_GPUS];

static void fail(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  exit(1);
}

static void check(CommfuseStatus status) {
  if (status != COMMFUSE_OK)
    fail(commfuseGetLastError());
}

static void checkCuda(cudaError_t status) {
  if (status != cudaSuccess)
    fail(cudaGetErrorString(status));
}

static void *runRank(void *communicator) {
  int gpu = (ncclComm_t *)communicator - communicators;
  cudaStream_t stream;
  float host[4] = {1, 2, 3, 10 * gpu}, *x, *y;
  checkCuda(cudaSetDevice(gpu));
  checkCuda(cudaStreamCreate(&stream));
  checkCuda(cudaMalloc((void **)&x, sizeof(host)));
  checkCuda(cudaMalloc((void **)&y, sizeof(host)));

  CommfuseRankOptions options = {.structSize = sizeof(options),
                                 .device = COMMFUSE_CUDA,
                                 .ncclComm = communicators[gpu]};
  CommfuseRank *rank;
  check(commfuseCreateRank(program, &options, &rank));
  check(commfuseSetStream(rank, stream));

  // The stream orders the call between the two copies.
  int64_t shape[] = {4};
  CommfuseTensor argument = {x, COMMFUSE_F32, 1, shape};
  CommfuseTensor result = {y, COMMFUSE_F32, 1, shape};
  checkCuda(cudaMemcpyAsync(x, host, sizeof(host), cudaMemcpyDefault, stream));
  check(commfuseCall(rank, "sum", &argument, 1, &result, 1));
  checkCuda(cudaMemcpyAsync(host, y, sizeof(host), cudaMemcpyDefault, stream));
  check(commfuseWait(rank));
  printf("rank %d: %g %g %g %g\n", gpu, host[0], host[1], host[2], host[3]);

  check(commfuseDestroyRank(rank));
  ncclCommDestroy(communicators[gpu]);
  checkCuda(cudaFree(x));
  checkCuda(cudaFree(y));
  checkCuda(cudaStreamDestroy(stream));
  return NULL;
}

int main(int argc, char **argv) {
  check(commfuseOpenProgram(argc > 1 ? argv[1] : NULL, &program));
  int ranks = commfuseGetProgramInfo(program)->rankCount, gpus;
  check(commfuseCountGpus(&gpus));
  if (ranks > gpus || ranks > MAX_GPUS)
    fail("there are too few GPUs for this program");
  ncclResult_t status = ncclCommInitAll(communicators, ranks, NULL);
  if (status != ncclSuccess)
    fail(ncclGetErrorString(status));

  pthread_t threads[MAX_GPUS];
  for (int gpu = 0; gpu < ranks; ++gpu)
    pthread_create(&threads[gpu], NULL, runRank, &communicators[gpu]);
  for (int gpu = 0; gpu < ranks; ++gpu)
    pthread_join(threads[gpu], NULL);
  commfuseCloseProgram(program);
}
