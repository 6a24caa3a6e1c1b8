//===- Passes.td - Passes into and out of the dialect ------*- tablegen -*-===//

#ifndef COMMFUSE_CONVERSION_PASSES_TD
#define COMMFUSE_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

def ConvertShardToCommFuse : Pass<"convert-shard-to-commfuse", "ModuleOp"> {
  let summary = "Translate a partitioned program's shard ops";
  let description = [{
    The ranks of a grid are numbered row-major. Within a group, the first of
    `grid_axes` varies slowest. An `all_slice` of an `all_reduce` over the same
    axes, which is what `shard-partition` makes, becomes a `reduce_scatter`.
  }];
  let dependentDialects = ["CommFuseDialect"];
}

def ConvertLinalgToCommFuse : Pass<"convert-linalg-to-commfuse"> {
  let summary = "Recover GEMMs from linalg contractions";
  let description = [{
    Takes any f32, bf16 or f16 contraction, named or generic, over any number of
    dimensions. The sum is then kept in f32, whatever the type of the result.
    One that is batched, or that sums over a dynamic size, becomes a loop of
    GEMMs if each product has 2^24 multiplications or more.
  }];
  let dependentDialects = ["CommFuseDialect", "scf::SCFDialect"];
}

def ConvertCommFuseToLaunches : Pass<"convert-commfuse-to-launches"> {
  let summary = "Turn GEMMs and collectives into calls of the runtime";
  let description = [{
    NCCL moves contiguous chunks, so on a GPU a collective on an inner dimension
    gets a transpose before or after it, unless it is `peer`.
  }];
  let options = [Option<"gpu", "gpu", "bool", "false", "Lower for a GPU">];
  let dependentDialects = ["CommFuseDialect", "linalg::LinalgDialect",
                           "math::MathDialect"];
}

def ExpandSwitches : Pass<"commfuse-expand-switches"> {
  let summary = "Choose an all-reduce's algorithm by its size at run time";
  let description = [{
    Leaves a branch with one launch for each algorithm that some batch needs.
    All ranks have one batch, so they take the same branch.
  }];
  let dependentDialects = ["arith::ArithDialect", "scf::SCFDialect"];
}

def FuseEpilogues : Pass<"commfuse-fuse-epilogues", "ModuleOp"> {
  let summary = "Move elementwise ops into the generated GEMMs before them";
  let description = [{
    Takes a linalg op that alone reads a product, and reads nothing else. Where
    it ends in bf16 or f16, its f32 exponentials and quotients use the GPU's
    approximations, whose errors are far below that last rounding.
  }];
  let dependentDialects = ["arith::ArithDialect", "gpu::GPUDialect",
                           "LLVM::LLVMDialect", "tensor::TensorDialect"];
}

def WidenSums : Pass<"commfuse-widen-sums"> {
  let summary = "Keep each running sum in a type in which its length does not show";
  let description = [{
    Reductions of bf16 and f16 accumulate in f32, and so does their softmax.
    Those of more than 4096 terms, and f32 reductions of more than 256, accumulate
    in f64. That is more exact than a tree of f32 sums, and keeps the loops as
    they are. The result is rounded once.
  }];
  let dependentDialects = ["CommFuseDialect", "arith::ArithDialect",
                           "linalg::LinalgDialect", "math::MathDialect",
                           "tensor::TensorDialect"];
}

def PrepareBufferization : Pass<"commfuse-prepare-bufferization", "ModuleOp"> {
  let summary = "Pass arguments and results in the caller's buffers";
  let description = [{
    Arguments become read-only buffers, and each result is computed into a
    buffer argument marked `bufferize.result`. Also turns
    splat constants into fills so that they take no room in the program.
  }];
  let dependentDialects = ["bufferization::BufferizationDialect",
                           "linalg::LinalgDialect", "math::MathDialect",
                           "memref::MemRefDialect"];
}

def LegalizeBuffers : Pass<"commfuse-legalize-buffers", "func::FuncOp"> {
  let summary = "Add the copies that static memory and the runtime need";
  let description = [{
    Each value that a loop carries gets one buffer for all trips, and every
    operand of a launch becomes dense and aligned. All copies become linalg ops.

    A GPU's host cannot read a tensor. So an element that it would read is set
    aside, and the offsets and scalars that follow from it are computed by the
    kernels that need them.
  }];
  let options = [Option<"gpu", "gpu", "bool", "false", "Lower for a GPU">];
  let dependentDialects = ["linalg::LinalgDialect", "memref::MemRefDialect",
                           "scf::SCFDialect"];
}

def PlanArenas : Pass<"commfuse-plan-arenas", "ModuleOp"> {
  let summary = "Place temporaries and constants at fixed offsets";
  let description = [{
    Appends a scratch and a constant arena to each function's arguments, so that
    a call allocates nothing. Buffers that are never live together share bytes.
  }];
  let dependentDialects = ["arith::ArithDialect", "memref::MemRefDialect"];
}

def OutlineKernels : Pass<"commfuse-outline-kernels", "ModuleOp"> {
  let summary = "Move linalg ops on buffers into GPU kernels";
  let description = [{
    A thread takes up to eight neighbouring points of an elementwise op, a warp
    each point of a reduction along rows, and otherwise a thread each point.
    Equal kernels are kept once.
  }];
  let dependentDialects = ["CommFuseDialect", "affine::AffineDialect",
                           "gpu::GPUDialect", "scf::SCFDialect",
                           "vector::VectorDialect"];
}

def ConvertCommFuseToNVVM : Pass<"convert-commfuse-to-nvvm", "ModuleOp"> {
  let summary = "Generate the GEMM and collective kernels";
  let description = [{
    Gives each launch its kernels. Equal kernels are generated once.
  }];
  let dependentDialects = ["gpu::GPUDialect", "LLVM::LLVMDialect",
                           "NVVM::NVVMDialect", "scf::SCFDialect"];
}

def ExpandMath : Pass<"commfuse-expand-math"> {
  let summary = "Lower the common math ops without a math library";
  let description = [{
    Exponentials, logarithms, tanh and erf in f32 become upstream's polynomials,
    which vectorize on CPUs and need no CUDA toolkit on GPUs. Roots and
    roundings become LLVM intrinsics.
  }];
  let dependentDialects = ["arith::ArithDialect", "LLVM::LLVMDialect", "math::MathDialect"];
}

def ConvertCommFuseToLLVM : Pass<"convert-commfuse-to-llvm", "ModuleOp"> {
  let summary = "Give functions the runtime's calling convention";
  let description = [{
    Each launch becomes a call that returns from the function if it fails, so
    control flow must already be unstructured.
  }];
  let dependentDialects = ["arith::ArithDialect", "cf::ControlFlowDialect",
                           "LLVM::LLVMDialect"];
}

#endif // COMMFUSE_CONVERSION_PASSES_TD
