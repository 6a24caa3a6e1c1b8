// RUN: commfuse-opt %s --split-input-file --verify-diagnostics | commfuse-opt --split-input-file | FileCheck %s

// CHECK-LABEL: @valid
func.func @valid(%x: tensor<4x8xf16>, %w: tensor<8xf16>) {
  // CHECK: using <push up_to 64, two_shot up_to 4096, library> required :
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push up_to 64, two_shot up_to 4096, library> required : tensor<4x8xf16>
  // CHECK: :2 = commfuse.all_reduce_many max %arg0, %arg1 over {{.*}} : tensor<4x8xf16>, tensor<8xf16>
  %1:2 = commfuse.all_reduce_many max %x, %w over [[0, 1]] : tensor<4x8xf16>, tensor<8xf16>
  // CHECK: all_reduce_norm %arg0 residual %0 weight %arg1 epsilon 5.000000e-01 over
  %2:2 = commfuse.all_reduce_norm %x residual %0 weight %w epsilon 0.5 over [[0, 1]] : tensor<4x8xf16>, tensor<8xf16>
  // CHECK: %[[TOKEN:.*]] = commfuse.start {
  // CHECK-NEXT: all_gather {{.*}} peer :
  %token = commfuse.start {
    %all = commfuse.all_gather %w dim 0 over [[0, 1]] peer : tensor<8xf16> -> tensor<16xf16>
    commfuse.yield %all : tensor<16xf16>
  }
  // CHECK: commfuse.wait %[[TOKEN]] : tensor<16xf16>
  %3 = commfuse.wait %token : tensor<16xf16>
  return
}

// -----

func.func @algorithms_c1_order(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{the limits must rise}}
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push up_to 9, one_shot up_to 8, library> : tensor<8xf32>
  return
}

// -----

func.func @algorithms_c1_missing(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{only the last algorithm may lack a limit}}
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push, library> : tensor<8xf32>
  return
}

// -----

func.func @all_reduce_c2(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{multimem takes only sums of f32, bf16 or f16}}
  %0 = commfuse.all_reduce sum %i over [[0, 1]] using <multimem> : tensor<8xi32>
  return
}

// -----

func.func @all_reduce_c3(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{push takes groups of up to 8 ranks}}
  %0 = commfuse.all_reduce sum %x over [[0, 1, 2, 3, 4, 5, 6, 7, 8]] using <push> : tensor<8xf32>
  return
}

// -----

func.func @all_reduce_c4(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{needs a last algorithm without a limit}}
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push up_to 8> : tensor<8xf32>
  return
}

// -----

func.func @all_reduce_many_c1(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{inputs of one element type}}
  %0:2 = commfuse.all_reduce_many sum %x, %i over [[0, 1]] : tensor<8xf32>, tensor<8xi32>
  return
}

// -----

func.func @all_reduce_many_c2(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{can average only floating-point types}}
  %0 = commfuse.all_reduce_many avg %i over [[0, 1]] : tensor<8xi32>
  return
}

// -----

func.func @all_reduce_norm_c1(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{needs rows of 8 to 16384 elements, in eights}}
  %0:2 = commfuse.all_reduce_norm %odd residual %odd weight %odd epsilon 0.5 over [[0, 1]] : tensor<7xf32>, tensor<7xf32>
  return
}

// -----

func.func @all_reduce_norm_c2(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{needs a weight of 'tensor<8xf32>'}}
  %0:2 = commfuse.all_reduce_norm %x residual %x weight %odd epsilon 0.5 over [[0, 1]] : tensor<8xf32>, tensor<7xf32>
  return
}

// -----

func.func @all_reduce_norm_c3(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{needs a last algorithm without a limit}}
  %0:2 = commfuse.all_reduce_norm %x residual %x weight %x epsilon 0.5 over [[0, 1]] using <push up_to 8> : tensor<8xf32>, tensor<8xf32>
  return
}

// -----

func.func @start_c1(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{hold at most one collective}}
  %t = commfuse.start {
    %0 = commfuse.all_reduce sum %x over [[0, 1]] : tensor<8xf32>
    %1 = commfuse.all_reduce sum %x over [[0, 1]] : tensor<8xf32>
    commfuse.yield
  }
  commfuse.wait %t
  return
}

// -----

func.func @start_c2(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{needs one wait, in the same block}}
  %t = commfuse.start { commfuse.yield }
  return
}

// -----

func.func @start_c3_collective(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{must be awaited before the next collective}}
  %t = commfuse.start { commfuse.yield }
  // expected-note @+1 {{this comes first}}
  %0 = commfuse.all_reduce sum %x over [[0, 1]] : tensor<8xf32>
  commfuse.wait %t
  return
}

// -----

func.func @start_c3_order(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  // expected-error @+1 {{must be awaited before any later start}}
  %t = commfuse.start { commfuse.yield }
  %u = commfuse.start { commfuse.yield }
  // expected-note @+1 {{this comes first}}
  commfuse.wait %u
  commfuse.wait %t
  return
}

// -----

func.func @wait_c1(%x: tensor<8xf32>, %i: tensor<8xi32>, %odd: tensor<7xf32>) {
  %t = commfuse.start { commfuse.yield }
  // expected-error @+1 {{needs the token of a start that yields its result types}}
  %0 = commfuse.wait %t : tensor<8xf32>
  return
}

// -----

func.func @all_reduce_norm_c4(%x: tensor<8xbf16>, %r: tensor<8xf16>) {
  // expected-error @+1 {{needs a residual of 'tensor<8xbf16>', or the same in f32}}
  %0:2 = commfuse.all_reduce_norm %x residual %r weight %x epsilon 0.5 over [[0, 1]] : tensor<8xbf16>, tensor<8xbf16>, tensor<8xf16>
  return
}
