// RUN: commfuse-opt %s --commfuse-fuse-all-gather-gemm='target=a100-sxm fuse=always' --remarks-filter=commfuse 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=WHY < %t
// RUN: commfuse-opt %s --commfuse-fuse-all-gather-gemm=fuse=never | FileCheck %s --check-prefix=NEVER --implicit-check-not=all_gather_gemm

// NEVER-LABEL: @written_fused
// NEVER-NEXT: commfuse.all_gather %arg0
// NEVER-NEXT: commfuse.gemm
// WHY: [Passed] all_gather_gemm {{.*}}Function=written_fused{{.*}}Choice=fused
func.func @written_fused(%x: tensor<4x8xf16>, %w: tensor<8x8xf16>) -> tensor<8x8xf16> {
  %0 = commfuse.all_gather_gemm %x [%w] over [[0, 1]] : (tensor<4x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  return %0 : tensor<8x8xf16>
}

// The second weight is computed late, and moves up.
// CHECK-LABEL: @two_weights_and_the_gathered_value
// CHECK-NEXT: %[[V:.*]] = arith.negf %arg1
// CHECK-NEXT: %[[Y:.*]]:3 = commfuse.all_gather_gemm %arg0 [%arg1, %[[V]] transposed] over {{\[}}[0, 1]] tile
// CHECK-NEXT: return %[[Y]]#0, %[[Y]]#1, %[[Y]]#2
// WHY: [Passed] {{.*}}fuse=always was given; fusing is predicted to
func.func @two_weights_and_the_gathered_value(%x: tensor<4x8xf16>, %w: tensor<8x8xf16>) -> (tensor<8x8xf16>, tensor<8x8xf16>, tensor<8x8xf16>) {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<4x8xf16> -> tensor<8x8xf16>
  %0 = commfuse.gemm %all, %w : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  %v = arith.negf %w : tensor<8x8xf16>
  %1 = commfuse.gemm %all, %v transposed : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  return %0, %1, %all : tensor<8x8xf16>, tensor<8x8xf16>, tensor<8x8xf16>
}

// CHECK-LABEL: @weight_made_by_the_first_product
// CHECK-NEXT: %[[Y:.*]]:2 = commfuse.all_gather_gemm %arg0 [%arg1]
// CHECK-NEXT: commfuse.gemm %[[Y]]#1, %[[Y]]#0
// WHY: [Passed]
func.func @weight_made_by_the_first_product(%x: tensor<4x8xf16>, %w: tensor<8x8xf16>) -> tensor<8x8xf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<4x8xf16> -> tensor<8x8xf16>
  %0 = commfuse.gemm %all, %w : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  %1 = commfuse.gemm %all, %0 : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  return %1 : tensor<8x8xf16>
}

// CHECK-LABEL: @declined
// CHECK-NOT: all_gather_gemm
func.func @declined(%x: tensor<4x8xf16>, %y: tensor<8x4xf16>, %w: tensor<8x8xf16>) {
  // WHY: [[@LINE+1]]:{{.*}}[Missed] {{.*}}the gathered value is a GEMM's weight
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<4x8xf16> -> tensor<8x8xf16>
  %1 = commfuse.gemm %w, %0 : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  // WHY: [[@LINE+1]]:{{.*}}[Missed] {{.*}}it gathers the dimension that the GEMM sums over
  %2 = commfuse.all_gather %y dim 1 over [[0, 1]] : tensor<8x4xf16> -> tensor<8x8xf16>
  %3 = commfuse.gemm %2, %w : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  // WHY: [[@LINE+1]]:{{.*}}[Missed] {{.*}}it goes to arith.negf at {{.*}}:[[@LINE+2]]:
  %4 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<4x8xf16> -> tensor<8x8xf16>
  %5 = arith.negf %4 : tensor<8x8xf16>
  return
}

// CHECK-LABEL: @f32
// CHECK-NEXT: commfuse.all_gather_gemm {{.*}}1]] using [<pipeline, chunks = 2
// WHY: [Passed] {{.*}}the generated kernels take bf16 and f16, not f32
func.func @f32(%x: tensor<4x8xf32>, %w: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<4x8xf32> -> tensor<8x8xf32>
  %1 = commfuse.gemm %0, %w : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %1 : tensor<8x8xf32>
}
