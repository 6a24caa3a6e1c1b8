// RUN: commfuse-opt %s --split-input-file --verify-diagnostics

func.func @tile_await_c1(%view: !llvm.ptr<1>, %op: i64, %n: i32, %flag: i1) {
  // expected-error @+1 {{must yield 'i1', 'i32', 'i1'}}
  %0 = tile.await %view op %op members 2 {
    tile.yield %flag : i1
  }
  return
}

// -----

func.func @tile_barrier_c1() {
  // expected-error @+1 {{needs a barrier below 16, and whole warps}}
  tile.barrier 0 threads 33
  return
}

// -----

func.func @tile_barrier_c2(%flag: i1) {
  // expected-error @+1 {{has a result if, and only if, it has a condition}}
  tile.barrier 0 threads 32 any %flag
  return
}

// -----

func.func @tile_loop_c1(%n: i32, %queue: !llvm.ptr<3>) {
  // expected-error @+1 {{must take a tile's number, and yield nothing}}
  tile.loop %n queue %queue : !llvm.ptr<3> threads 32 {
    tile.yield
  }
  return
}

// -----

func.func @tile_loop_c2(%n: i32, %queue: !llvm.ptr<3>) {
  // expected-error @+1 {{needs specialized warps for a cluster}}
  tile.loop %n queue %queue : !llvm.ptr<3> threads 32 {
  ^bb0(%tile: i32):
    tile.yield
  } {cluster = 2}
  return
}

// -----

func.func @tile_apply_c1(%x: f32) {
  // expected-error @+1 {{needs an epilogue of its own types}}
  %0 = tile.apply @missing(%x) : (f32) -> f32
  return
}

// -----

// expected-error @+1 {{must take the product, and yield one value}}
tile.epilogue @tile_epilogue_c1 {
^bb0(%x: f32):
  tile.yield
}
