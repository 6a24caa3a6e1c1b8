// RUN: commfuse-opt %s --split-input-file --commfuse-lower=gpu | FileCheck %s

// CHECK: gpu.module @kernels [#nvvm.target<O = 3, chip = "sm_90a"
// CHECK-LABEL: llvm.func @gemm_
// CHECK: tile.loop specialized {{.*}} draws
// CHECK: cp.async.bulk.tensor
// CHECK: } {cluster = 2
// CHECK: tile.loop specialized {{.*}} threads 256
// CHECK: nvvm.wgmma.fence.aligned
// CHECK: nvvm.wgmma.mma_async
// CHECK: nvvm.wgmma.commit.group
// CHECK-NOT: tile.await
// CHECK: llvm.return
func.func @f(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<128x128xbf16> {
  %0 = commfuse.gemm %x, %w tile <m = 128, n = 128, k = 64, stages = 3, warpsM = 8, warpsN = 1, wgmma = true, cluster = 2>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<128x128xbf16>
  return %0 : tensor<128x128xbf16>
}

// -----

// CHECK-LABEL: llvm.func @all_gather_gemm_w2
// Only the warp that loads waits for the peers.
// CHECK: tile.loop specialized {{.*}} draws
// CHECK: tile.await
// CHECK: cp.async.bulk.tensor
// CHECK: tile.loop specialized {{.*}} threads 256
// CHECK-NOT: tile.await
// CHECK: nvvm.wgmma.mma_async
func.func @f(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<256x128xbf16> {
  %0 = commfuse.all_gather_gemm %x [%w] over [[0, 1]] tile <m = 128, n = 128, k = 64, stages = 3, warpsM = 8, warpsN = 1, wgmma = true, cluster = 2>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<256x128xbf16>
  return %0 : tensor<256x128xbf16>
}

// -----

// CHECK-LABEL: llvm.func @gemm_reduce_scatter_w2
// Three further warps send the results.
// CHECK: tile.loop specialized {{.*}} threads 96
// CHECK: tile.await
// CHECK: tile.peer_address data
// CHECK: tile.count_down
// CHECK: tile.notify %
// CHECK: tile.loop specialized {{.*}} threads 256
// CHECK: nvvm.wgmma.mma_async
func.func @f(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<64x128xbf16> {
  %0 = commfuse.gemm_reduce_scatter sum %x, %w over [[0, 1]] tile <m = 128, n = 128, k = 64, stages = 3, warpsM = 8, warpsN = 1, wgmma = true, cluster = 2>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<64x128xbf16>
  return %0 : tensor<64x128xbf16>
}

// -----

// CHECK-LABEL: llvm.func @gemm_
// The block that counts last adds the parts, and none waits.
// CHECK: nvvm.wgmma.mma_async
// CHECK: tile.count_down
// CHECK: llvm.fadd
// CHECK-NOT: tile.await
// CHECK: llvm.return
func.func @split(%x: tensor<8x1024xbf16>, %w: tensor<1024x64xbf16>) -> tensor<8x64xbf16> {
  %0 = commfuse.gemm %x, %w tile <m = 64, n = 64, k = 64, stages = 3, warpsM = 4, warpsN = 1, wgmma = true, splits = 4>
      : (tensor<8x1024xbf16>, tensor<1024x64xbf16>) -> tensor<8x64xbf16>
  return %0 : tensor<8x64xbf16>
}

// -----

// CHECK-LABEL: llvm.func @gemm_
// Two sets of four warps multiply.
// CHECK: tile.loop specialized {{.*}} threads 256
// CHECK: nvvm.wgmma.mma_async
func.func @ping_pong(%x: tensor<128x256xbf16>, %w: tensor<256x128xbf16>) -> tensor<128x128xbf16> {
  %0 = commfuse.gemm %x, %w tile <m = 64, n = 128, k = 64, stages = 3, warpsM = 4, warpsN = 1, wgmma = true, pingPong = true>
      : (tensor<128x256xbf16>, tensor<256x128xbf16>) -> tensor<128x128xbf16>
  return %0 : tensor<128x128xbf16>
}
