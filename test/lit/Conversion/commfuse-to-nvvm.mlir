// RUN: commfuse-opt %s --commfuse-lower=gpu | FileCheck %s

// CHECK-COUNT-2: commfuse.launch all_gather_gemm {{.*}}symbol = "[[GEMM:all_gather_gemm_w2_[^"]*]]", blocks = 4, threads = 128, sharedBytes = 24640
// CHECK: llvm.mlir.global external @tile_counter(0 : i32)
// CHECK: llvm.func @[[GEMM]]
// CHECK: llvm.load {{.*}} atomic acquire
// CHECK: trap;
// CHECK: nvvm.cp.async.shared.global
// CHECK: nvvm.ldmatrix
// CHECK: nvvm.mma.sync
// CHECK: atom.relaxed.gpu.global.inc.u32
// CHECK: llvm.store {{.*}} atomic release
// CHECK: llvm.func @acquire_w2
// CHECK-NOT: llvm.func
func.func @twice(%x: tensor<64x64xbf16>, %w: tensor<64x128xbf16>) -> (tensor<128x128xbf16>, tensor<128x128xbf16>) {
  %0 = commfuse.all_gather_gemm %x [%w] over [[0, 1]] tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      : (tensor<64x64xbf16>, tensor<64x128xbf16>) -> tensor<128x128xbf16>
  %1 = commfuse.all_gather_gemm %x [%w] over [[0, 1]] tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      : (tensor<64x64xbf16>, tensor<64x128xbf16>) -> tensor<128x128xbf16>
  return %0, %1 : tensor<128x128xbf16>, tensor<128x128xbf16>
}
