//===- TileOps.td - The dialect's operations ---------------*- tablegen -*-===//

#ifndef COMMFUSE_DIALECT_TILE_TILEOPS_TD
#define COMMFUSE_DIALECT_TILE_TILEOPS_TD

include "commfuse/Dialect/Tile/TileBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Global : Type<CPred<[{
    ::llvm::isa<::mlir::LLVM::LLVMPointerType>($_self) &&
    ::llvm::cast<::mlir::LLVM::LLVMPointerType>($_self).getAddressSpace() == 1}]>,
    "pointer to global memory">,
    BuildableType<"::mlir::LLVM::LLVMPointerType::get($_builder.getContext(), 1)">;
def Tile_Flag : AnyTypeOf<[I32, I64]>;

def Tile_MemberOp : Tile_Op<"member", [Pure]> {
  let summary = "This GPU's place in its group";
  let arguments = (ins Tile_Global:$view);
  let results = (outs I32:$result);
  let assemblyFormat = "$view attr-dict";
}

def Tile_PeerAddressOp : Tile_Op<"peer_address", [Pure]> {
  let summary = "A member's memory, as this GPU addresses it";
  let description = [{
    ```mlir
    %area = tile.peer_address data %view[%member]
    ```
  }];
  let arguments = (ins Tile_Area:$area, Tile_Global:$view, I32:$member);
  let results = (outs Tile_Global:$result);
  let assemblyFormat = "$area $view `[` $member `]` attr-dict";
}

def Tile_NotifyOp : Tile_Op<"notify"> {
  let summary = "Sets a flag that another GPU, or the host, reads";
  let description = [{
    Whoever observes the value also sees this thread's earlier writes, and those
    that a barrier has ordered before them. `relaxed` orders nothing.
  }];
  let arguments = (ins Tile_Flag:$value, Tile_Global:$flag, UnitAttr:$relaxed);
  let assemblyFormat = "(`relaxed` $relaxed^)? $value `to` $flag attr-dict `:` type($value)";
}

def Tile_ObserveOp : Tile_Op<"observe"> {
  let summary = "Reads such a flag once";
  let arguments = (ins Tile_Global:$flag, UnitAttr:$relaxed);
  let results = (outs Tile_Flag:$result);
  let assemblyFormat = "(`relaxed` $relaxed^)? $flag attr-dict `:` type($result)";
}

def Tile_AwaitOp : Tile_Op<"await", [SingleBlock, NoRegionArguments]> {
  let summary = "One thread's bounded wait for other GPUs";
  let description = [{
    It repeats its body, which yields whether the wait is over, the member to blame
    if not, whether the members are out of step, and then further results. It gives
    up at the channel's time-out, when they are out of step, or if the rank has
    failed before. It then tells all `members` and the host that `op` has failed.

    ```mlir
    %gave_up = tile.await %view op %op members 8 {
      %seen = tile.observe %flag : i32
      %is_over = llvm.icmp "eq" %seen, %epoch : i32
      tile.yield %is_over, %sender, %false : i1, i32, i1
    }
    ```

    - tile_await_c1: The body yields an `i1`, an `i32`, an `i1`, and the further results.
  }];
  let arguments = (ins Tile_Global:$view, I64:$op, ConfinedAttr<I64Attr, [IntPositive]>:$members);
  let results = (outs I1:$gave_up, Variadic<AnyType>:$values);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$view `op` $op `members` $members $region attr-dict (`:` type($values)^)?";
  let hasRegionVerifier = 1;
}

def Tile_CountDownOp : Tile_Op<"count_down"> {
  let summary = "Counts this GPU's threads up to a total, and starts again";
  let description = [{
    It is true for the thread that completes the count, which then sees all that
    the others wrote before they counted.
  }];
  let arguments = (ins Tile_Global:$counter, I32:$total);
  let results = (outs I1:$is_last);
  let assemblyFormat = "$counter `of` $total attr-dict";
}

def Tile_BarrierOp : Tile_Op<"barrier"> {
  let summary = "Waits for some warps of the block";
  let description = [{
    With `any`, it also tells whether the condition held in any of the threads.

    - tile_barrier_c1: The barrier is one of 16, and the threads are whole warps.
    - tile_barrier_c2: It has a result if it has a condition.
  }];
  let arguments = (ins I64Attr:$number, I64Attr:$threads, Optional<I1>:$condition);
  let results = (outs Optional<I1>:$result);
  let assemblyFormat = "$number `threads` $threads (`any` $condition^)? attr-dict (`:` type($result)^)?";
  let hasVerifier = 1;
}

def Tile_LoopOp : Tile_Op<"loop", [SingleBlockImplicitTerminator<"YieldOp">]> {
  let summary = "Runs its body for each tile that falls to this block's cluster";
  let description = [{
    A cluster starts with the tile of its own number, and draws further ones below
    `count` from a counter. So if another kernel keeps some blocks off the GPU, the
    others do their share. The `queue` in shared memory passes the numbers round.

    Without `specialized`, all `threads` of the block run one loop. With it, warps
    that have different jobs run a loop each, and the queue must start at zero. In
    one of a kernel's loops, `draws` holds for one thread of the block.

    - tile_loop_c1: The body takes one `i32`, and yields nothing.
    - tile_loop_c2: A cluster of several blocks needs `specialized`.
  }];
  let arguments = (ins I32:$count, AnyType:$queue, Optional<I1>:$draws, I64Attr:$threads,
                       DefaultValuedAttr<I64Attr, "1">:$cluster, UnitAttr:$specialized);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    (`specialized` $specialized^)? $count `queue` $queue `:` type($queue)
    (`draws` $draws^)? `threads` $threads $region attr-dict
  }];
  let hasRegionVerifier = 1;
}

def Tile_EpilogueOp : Tile_Op<"epilogue", [IsolatedFromAbove, SingleBlock, Symbol]> {
  let summary = "Elementwise ops that a GEMM applies before it stores a result";
  let description = [{
    The body takes one element of the product, and the same element of each of the
    epilogue's operands. Where it ends in bf16 or f16, its f32 exponentials and
    quotients use the GPU's approximations, whose errors are far below that rounding.

    ```mlir
    tile.epilogue @add_residual {
    ^bb0(%product: bf16, %residual: bf16):
      %sum = arith.addf %product, %residual : bf16
      tile.yield %sum : bf16
    }
    ```

    - tile_epilogue_c1: The body takes one or more values, and yields one.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name $region attr-dict";
  let hasRegionVerifier = 1;
}

def Tile_ApplyOp : Tile_Op<"apply", [Pure, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Applies an epilogue to one element";
  let description = [{
    - tile_apply_c1: Its types are those of the epilogue.
  }];
  let arguments = (ins FlatSymbolRefAttr:$epilogue, Variadic<AnyFloat>:$values);
  let results = (outs AnyFloat:$result);
  let assemblyFormat = "$epilogue `(` $values `)` attr-dict `:` functional-type($values, $result)";
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, ParentOneOf<["AwaitOp", "EpilogueOp", "LoopOp"]>]> {
  let summary = "Ends a body";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
  let builders = [OpBuilder<(ins), [{ /* It yields nothing. */ }]>];
}

#endif // COMMFUSE_DIALECT_TILE_TILEOPS_TD
