//===- Cooperation.cu - Synchronisation idioms for nvcc to compile --------===//
//
// NVIDIA's headers choose the instructions, fences and scopes.
//
//===----------------------------------------------------------------------===//

#include <cooperative_groups.h>
#include <cuda.h>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/ptx>
#include <cuda_pipeline.h>

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

constexpr unsigned kThreads = 64;

/// Each block sums its part, and the last to finish sums the parts.
extern "C" __global__ void lastBlockSums(const int *values, int *parts,
                                         unsigned *finished, int *total) {
  __shared__ int sums[kThreads];
  sums[threadIdx.x] = values[blockIdx.x * kThreads + threadIdx.x];
  __syncthreads();
  if (threadIdx.x >= warpSize)
    return;
  for (unsigned half = kThreads / 2; half; half /= 2) {
    if (threadIdx.x < half)
      sums[threadIdx.x] += sums[threadIdx.x + half];
    __syncwarp();
  }
  if (threadIdx.x != 0)
    return;
  parts[blockIdx.x] = sums[0];
  __threadfence();
  if (atomicInc(finished, gridDim.x - 1) != gridDim.x - 1)
    return;
  __threadfence();
  for (unsigned block = 0; block < gridDim.x; ++block)
    *total += parts[block];
}

/// Waits for its turn, adds to its inbox and passes that to the next GPU.
template <cuda::thread_scope Scope>
static __device__ void relay(const int *inbox, int *flag, int *nextInbox,
                             int *nextFlag) {
  if (threadIdx.x == 0)
    while (
        !cuda::atomic_ref<int, Scope>(*flag).load(cuda::memory_order_acquire))
      __nanosleep(50);
  __syncthreads();
  nextInbox[threadIdx.x] = inbox[threadIdx.x] + threadIdx.x;
  __syncthreads();
  if (threadIdx.x == 0)
    cuda::atomic_ref<int, Scope>(*nextFlag).store(1,
                                                  cuda::memory_order_release);
}

extern "C" __global__ void relayInSystem(int *a, int *b, int *c, int *d) {
  relay<cuda::thread_scope_system>(a, b, c, d);
}

extern "C" __global__ void relayInDevice(int *a, int *b, int *c, int *d) {
  relay<cuda::thread_scope_device>(a, b, c, d);
}

/// Copies 4, 8 and 16 bytes a thread, each with its end zeroed, and stores
/// the words back to front.
extern "C" __global__ void reverseWithCpAsync(const int *values, int *results) {
  constexpr unsigned words = 7 * kThreads;
  __shared__ alignas(16) int staged[words];
  auto copy = [&](unsigned at, unsigned bytes, unsigned zeros) {
    __pipeline_memcpy_async(staged + at, values + at, bytes, zeros);
    __pipeline_commit();
  };
  copy(threadIdx.x, 4, 2);
  copy(kThreads + 2 * threadIdx.x, 8, 4);
  copy(3 * kThreads + 4 * threadIdx.x, 16, 4);
  __pipeline_wait_prior(0);
  __syncthreads();
  for (unsigned i = threadIdx.x; i < words; i += kThreads)
    results[i] = staged[words - 1 - i];
}

/// Negates each of `tiles` tiles in place, and reverses it between a bulk load
/// and a bulk store.
extern "C" __global__ void reverseWithBulkCopies(int *values, int *results,
                                                 int tiles) {
  using Barrier = cuda::barrier<cuda::thread_scope_block>;
  __shared__ alignas(16) int loaded[kThreads], reversed[kThreads];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ Barrier barrier;
  if (threadIdx.x == 0)
    init(&barrier, kThreads);
  for (int tile = 0; tile < tiles; ++tile)
    values[tile * kThreads + threadIdx.x] *= -1;
  ptx::fence_proxy_async(ptx::space_global);
  __syncthreads();
  for (int tile = 0; tile < tiles; ++tile) {
    if (threadIdx.x == 0)
      cuda::memcpy_async(loaded, values + tile * kThreads,
                         cuda::aligned_size_t<16>(sizeof(loaded)), barrier);
    barrier.arrive_and_wait();
    reversed[threadIdx.x] = loaded[kThreads - 1 - threadIdx.x];
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    if (threadIdx.x == 0) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared,
                         results + tile * kThreads, reversed,
                         uint32_t{sizeof(reversed)});
      ptx::cp_async_bulk_commit_group();
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
  }
}

/// Each block of a cluster reads the shared memory of the next.
extern "C" __global__ void __cluster_dims__(4)
    rotateInCluster(const int *values, int *results) {
  __shared__ int own[kThreads];
  cg::cluster_group cluster = cg::this_cluster();
  unsigned index = blockIdx.x * kThreads + threadIdx.x;
  own[threadIdx.x] = values[index];
  cluster.sync();
  results[index] = cluster.map_shared_rank(
      own, (cluster.block_rank() + 1) % cluster.num_blocks())[threadIdx.x];
  cluster.sync();
}

/// Sums the products of the two rows of each plane. Each block of a pair loads
/// one row for both, and tells both when it has read a plane. Block 1 negates
/// its sums.
extern "C" __global__ void __cluster_dims__(2)
    sumWithMulticast(const __grid_constant__ CUtensorMap map, int *results,
                     int planes) {
  __shared__ alignas(128) int rows[2][kThreads];
  __shared__ uint64_t full, empty;
  cg::cluster_group cluster = cg::this_cluster();
  int rank = cluster.block_rank();
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(&full, 1);
    ptx::mbarrier_init(&empty, 2);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  ptx::barrier_cluster_wait();

  int sum = 0;
  for (int plane = 0; plane < planes; ++plane) {
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta,
                                     ptx::space_shared, &full, sizeof(rows));
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                rows[rank], &map, {0, rank, plane}, &full,
                                uint16_t{3});
    }
    while (!ptx::mbarrier_try_wait_parity(&full, plane & 1)) {
    }
    sum += rows[0][threadIdx.x] * rows[1][threadIdx.x];
    __syncthreads();
    if (threadIdx.x < 2)
      ptx::mbarrier_arrive(ptx::sem_release, ptx::scope_cluster,
                           ptx::space_cluster,
                           cluster.map_shared_rank(&empty, threadIdx.x));
    while (threadIdx.x == 0 &&
           !ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster,
                                          &empty, plane & 1)) {
    }
  }
  results[rank * kThreads + threadIdx.x] = rank ? -sum : sum;
}
