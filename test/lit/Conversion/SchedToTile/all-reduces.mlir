// RUN: commfuse-opt %s --split-input-file --commfuse-lower=gpu | FileCheck %s

// CHECK: chip = "sm_80"
// CHECK-LABEL: llvm.func @{{.*}}push
// Data and flag travel in one store, so nothing is released.
// CHECK: tile.peer_address data
// CHECK-NOT: tile.notify %
// CHECK: tile.await
func.func @f(%x: tensor<64xbf16>) -> tensor<64xbf16> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push> required : tensor<64xbf16>
  return %0 : tensor<64xbf16>
}

// -----

// CHECK-LABEL: llvm.func @{{.*}}one_shot
// Each block signals its own slice, so blocks are counted only at the end.
// CHECK: tile.await
// CHECK-NOT: tile.count_down
// CHECK: tile.notify %
// CHECK: tile.await
// CHECK: llvm.fadd
// CHECK: tile.count_down
func.func @f(%x: tensor<64xbf16>) -> tensor<64xbf16> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <one_shot> required : tensor<64xbf16>
  return %0 : tensor<64xbf16>
}

// -----

// CHECK-LABEL: llvm.func @{{.*}}two_shot
// CHECK-NOT: tile.count_down
// CHECK: tile.notify %
// CHECK: tile.await
// CHECK-NOT: tile.count_down
// CHECK: tile.notify %
// CHECK: tile.await
// CHECK: tile.count_down
func.func @f(%x: tensor<64xbf16>) -> tensor<64xbf16> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <two_shot> required : tensor<64xbf16>
  return %0 : tensor<64xbf16>
}

// -----

// CHECK: chip = "sm_90"
// CHECK-LABEL: llvm.func @{{.*}}multimem
// CHECK: griddepcontrol
// CHECK: multimem.ld_reduce
// CHECK: multimem.st
func.func @f(%x: tensor<64xbf16>) -> tensor<64xbf16> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <multimem> required : tensor<64xbf16>
  return %0 : tensor<64xbf16>
}
