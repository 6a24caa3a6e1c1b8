//===- Arithmetic.cu - Scalar and warp operations for nvcc to compile -----===//
//
// Thread i takes element i of each input, and stores its results as row i.
//
//===----------------------------------------------------------------------===//

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <typename T, typename... Values>
static __device__ void storeRow(T *table, Values... values) {
  table += threadIdx.x * sizeof...(Values);
  ((*table++ = values), ...);
}

extern "C" __global__ void integers(const int32_t *as, const int32_t *bs,
                                    int64_t *results) {
  int32_t a = as[threadIdx.x], b = bs[threadIdx.x];
  uint32_t u = a, v = b;
  int64_t wide = int64_t{a} * b;
  storeRow(results, u + v, u - v, u * v, wide, __mulhi(a, b), __umulhi(u, v),
           a / b, a % b, u / v, a / 7, wide / 1000003, min(a, b), max(u, v),
           abs(a), a >> (v & 31), u >> (v & 31), u << (v & 31), (u & v) ^ ~u,
           __popc(u), __clz(u >> 9), __brev(u), __byte_perm(u, v, 0x7250),
           __funnelshift_l(u, v, 12), int8_t(a), u >> 5 & 0x7ff, a < b, u < v);
}

extern "C" __global__ void floats(const float *as, const float *bs,
                                  float *results) {
  float a = as[threadIdx.x], b = bs[threadIdx.x];
  storeRow(results, __fadd_rn(a, b), __fmul_rn(a, b), a / b, sqrtf(fabsf(a)),
           fminf(a, b), fmaxf(a, b), copysignf(a, b), floorf(a), rintf(a),
           float(int(a)), float(double(a) * double(b) + 1.0),
           __half2float(__float2half(a)), __bfloat162float(__float2bfloat16(a)),
           __high2float(__floats2bfloat162_rn(a, b)),
           __half2float(__hmul(__float2half(a), __float2half(b))),
           __saturatef(a), a > b ? a : -b);
}

/// Sums, differences and products that need the carry flag.
extern "C" __global__ void wideIntegers(const __uint128_t *as,
                                        const __uint128_t *bs,
                                        __uint128_t *results) {
  __uint128_t a = as[threadIdx.x], b = bs[threadIdx.x];
  storeRow(results, a + b, a - b, a * b);
}

/// These expand to long sequences from the math library. Large angles take its
/// slow path.
template <typename T>
static __device__ void storeFunctions(const T *as, T *results) {
  T a = as[threadIdx.x], size = fabs(a), angle = a * T(1 << 30);
  storeRow(results, exp(a), expm1(a), log(size), log1p(size), pow(size, a),
           tanh(a), erf(a), rsqrt(size), sin(a), tan(a), atan2(a, T(3)),
           sin(angle), cos(angle));
}

extern "C" __global__ void singleFunctions(const float *as, float *results) {
  storeFunctions(as, results);
}

extern "C" __global__ void doubleFunctions(const double *as, double *results) {
  storeFunctions(as, results);
}

extern "C" __global__ void exchanges(const int32_t *as, int32_t *results) {
  constexpr unsigned all = ~0u;
  int32_t a = as[threadIdx.x];
  storeRow(results, __shfl_sync(all, a, 5), __shfl_sync(all, a, 3, 8),
           __shfl_xor_sync(all, a, 6), __shfl_up_sync(all, a, 2),
           __shfl_down_sync(all, a, 3), __ballot_sync(all, a > 0),
           __any_sync(all, a > 0), __all_sync(all, a > 0),
           __reduce_max_sync(all, a), __syncthreads_count(a > 0),
           __syncthreads_or(a > 0), __syncthreads_and(a > 0));
}

static __device__ __noinline__ int collatzSteps(uint64_t value) {
  int steps = 0;
  for (; value != 1; ++steps)
    value = value % 2 ? 3 * value + 1 : value / 2;
  return steps;
}

/// Divergent loops, a real call, and an array in local memory.
extern "C" __global__ void control(int32_t *results) {
  int32_t histogram[16] = {};
  for (unsigned value = 1; value <= threadIdx.x; ++value)
    ++histogram[collatzSteps(value) % 16];
  results[threadIdx.x] = histogram[threadIdx.x % 16];
}
