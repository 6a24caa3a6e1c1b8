// RUN: commfuse-opt %s --split-input-file --commfuse-lower=gpu | FileCheck %s

// CHECK: gpu.module @kernels [#nvvm.target<O = 3, chip = "sm_80"
// CHECK-LABEL: llvm.func @gemm_
// CHECK: tile.loop %
// CHECK-NOT: tile.await
// CHECK: nvvm.cp.async.shared.global
// CHECK: nvvm.ldmatrix
// CHECK: nvvm.mma.sync
// CHECK-NOT: tile.notify
// CHECK: llvm.return
func.func @f(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<128x128xbf16> {
  %0 = commfuse.gemm %x, %w tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<128x128xbf16>
  return %0 : tensor<128x128xbf16>
}

// -----

// CHECK-LABEL: llvm.func @all_gather_gemm_w2
// CHECK: tile.loop %
// A tile waits for its rows before it loads them.
// CHECK: tile.await
// CHECK: nvvm.cp.async.shared.global
// CHECK: nvvm.mma.sync
// The last block releases the channel.
// CHECK: tile.count_down
// CHECK: tile.notify %
func.func @f(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<256x128xbf16> {
  %0 = commfuse.all_gather_gemm %x [%w] over [[0, 1]] tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<256x128xbf16>
  return %0 : tensor<256x128xbf16>
}

// -----

// CHECK-LABEL: llvm.func @gemm_reduce_scatter_w2
// CHECK: tile.loop %
// CHECK: nvvm.mma.sync
// It stores to the rows' owner, and the last tile for an owner tells it.
// CHECK: tile.peer_address data
// CHECK: tile.count_down
// CHECK: tile.notify %
func.func @f(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<64x128xbf16> {
  %0 = commfuse.gemm_reduce_scatter sum %x, %w over [[0, 1]] tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<64x128xbf16>
  return %0 : tensor<64x128xbf16>
}
