// RUN: commfuse-opt %s --split-input-file --verify-diagnostics

!t = tensor<8xf32>
func.func @start_c2(%x: !t, %n: index) {
  // expected-error @+1 {{needs one wait, in the same block, or a loop that carries its token to one}}
  %first = commfuse.start {
    %y = commfuse.collective_permute %x from [1, 0] over [[0, 1]] : !t
    commfuse.yield %y : !t
  }
  %r = scf.for %i = %n to %n step %n iter_args(%token = %first) -> !commfuse.token {
    %held = commfuse.wait %token : !t
    %next = commfuse.start {
      %y = commfuse.collective_permute %held from [1, 0] over [[0, 1]] : !t
      commfuse.yield %y : !t
    }
    scf.yield %next : !commfuse.token
  }
  return
}

// -----

!t = tensor<8xf32>
func.func @start_c2(%x: !t, %other: tensor<4xf32>, %n: index) {
  %first = commfuse.start {
    %y = commfuse.collective_permute %x from [1, 0] over [[0, 1]] : !t
    commfuse.yield %y : !t
  }
  %r = scf.for %i = %n to %n step %n iter_args(%token = %first) -> !commfuse.token {
    %held = commfuse.wait %token : !t
    // expected-error @+1 {{must yield the types that the waits for its token give}}
    %next = commfuse.start {
      %y = commfuse.collective_permute %other from [1, 0] over [[0, 1]] : tensor<4xf32>
      commfuse.yield %y : tensor<4xf32>
    }
    scf.yield %next : !commfuse.token
  }
  %last = commfuse.wait %r : !t
  return
}

// -----

!t = tensor<8xf32>
func.func @start_c3(%x: !t, %n: index) {
  // expected-error @+1 {{must be awaited before the next collective}}
  %first = commfuse.start {
    %y = commfuse.collective_permute %x from [1, 0] over [[0, 1]] : !t
    commfuse.yield %y : !t
  }
  %r = scf.for %i = %n to %n step %n iter_args(%token = %first) -> !commfuse.token {
    // expected-note @+1 {{this comes first}}
    %sum = commfuse.all_reduce sum %x over [[0, 1]] : !t
    %held = commfuse.wait %token : !t
    %next = commfuse.start {
      %y = commfuse.collective_permute %held from [1, 0] over [[0, 1]] : !t
      commfuse.yield %y : !t
    }
    scf.yield %next : !commfuse.token
  }
  %last = commfuse.wait %r : !t
  return
}
