// RUN: commfuse-opt %s --split-input-file --verify-diagnostics --convert-tile-to-nvvm | FileCheck %s --implicit-check-not='tile.'

gpu.module @kernels [#nvvm.target<chip = "sm_80">] {
  // CHECK-LABEL: @flags
  llvm.func @flags(%view: !llvm.ptr<1>, %value: i32) {
    // CHECK: llvm.load {{.*}}invariant
    %member = tile.member %view
    %area = tile.peer_address control %view[%member]
    // CHECK: llvm.store %arg1, {{.*}} atomic release
    tile.notify %value to %area : i32
    // CHECK: llvm.store %arg1, {{.*}} atomic monotonic
    tile.notify relaxed %value to %area : i32
    // CHECK: llvm.load {{.*}} atomic acquire
    %seen = tile.observe %area : i32
    // CHECK: atom.acq_rel.gpu
    %last = tile.count_down %area of %value
    // CHECK: bar{{.*}}red.or
    %any = tile.barrier 1 threads 64 any %last : i1
    llvm.return
  }

  // CHECK-LABEL: @bounded_wait
  // CHECK: scf.while
  // CHECK: globaltimer
  // CHECK: trap;
  llvm.func @bounded_wait(%view: !llvm.ptr<1>, %op: i64, %sender: i32, %never: i1) {
    %gave_up = tile.await %view op %op members 2 {
      tile.yield %never, %sender, %never : i1, i32, i1
    }
    llvm.return
  }

  // CHECK-LABEL: llvm.func internal @rounded(%{{.*}}: f32) -> bf16
  // CHECK: "llvm.nvvm.ex2.approx"
  tile.epilogue @rounded {
  ^bb0(%x: f32):
    %0 = math.exp %x : f32
    %1 = arith.truncf %0 : f32 to bf16
    tile.yield %1 : bf16
  }

  // CHECK-LABEL: llvm.func internal @exact(%{{.*}}: f32) -> f32
  // CHECK-NEXT: math.exp
  tile.epilogue @exact {
  ^bb0(%x: f32):
    %0 = math.exp %x : f32
    tile.yield %0 : f32
  }

  // CHECK-LABEL: @apply
  // CHECK-NEXT: llvm.call @exact(%arg0)
  llvm.func @apply(%x: f32) {
    %0 = tile.apply @exact(%x) : (f32) -> f32
    llvm.return
  }

  // CHECK-LABEL: @tiles
  // CHECK: scf.while
  // CHECK: atom.relaxed.gpu.global.inc.u32
  llvm.func @tiles(%count: i32, %queue: !llvm.ptr<3>, %draws: i1) {
    tile.loop %count queue %queue : !llvm.ptr<3> draws %draws threads 32 {
    ^bb0(%tile: i32):
      tile.yield
    }
    llvm.return
  }
}

// -----

gpu.module @kernels [#nvvm.target<chip = "sm_90a">] {
  // CHECK-LABEL: @tiles
  // CHECK: scf.while
  // CHECK: atom.relaxed.gpu.global.inc.u32
  llvm.func @tiles(%count: i32, %queue: !llvm.ptr<3>, %draws: i1) {
    tile.loop specialized %count queue %queue : !llvm.ptr<3> draws %draws threads 32 {
    ^bb0(%tile: i32):
      tile.yield
    }
    llvm.return
  }
}

// -----

gpu.module @kernels [#nvvm.target<chip = "sm_80">] {
  llvm.func @tiles(%count: i32, %queue: !llvm.ptr<3>, %draws: i1) {
    // expected-error @+1 {{has specialized warps, which need sm_90, and the module's target is sm_80}}
    tile.loop specialized %count queue %queue : !llvm.ptr<3> draws %draws threads 32 {
    ^bb0(%tile: i32):
      tile.yield
    }
    llvm.return
  }
}

// -----

gpu.module @kernels [#nvvm.target<chip = "sm_80">] {
  func.func @f() {
    // expected-error @+1 {{must be inside an llvm.func}}
    tile.barrier 0 threads 32
    return
  }
}
