//===- SchedOps.td - Schedules, and running them -----------*- tablegen -*-===//

#ifndef COMMFUSE_DIALECT_SCHED_SCHEDOPS_TD
#define COMMFUSE_DIALECT_SCHED_SCHEDOPS_TD

include "commfuse/Dialect/Sched/KernelOps.td"
include "commfuse/Dialect/Sched/StepOps.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"
include "mlir/Interfaces/FunctionInterfaces.td"
include "mlir/IR/SymbolInterfaces.td"

def Sched_ScheduleOp : Sched_Op<"schedule", [
    FunctionOpInterface, IsolatedFromAbove, NoTerminator]> {
  let summary = "The ways in which one kind of op can run";
  let description = [{
    `label` names its ops in errors and traces. If its sizes vary, it has the
    `commfuse.max_batch` of the functions that execute it. An argument with
    `sched.in_scratch` is always a whole buffer of the scratch arena. With
    `trial_results`, the machine may run it on synthetic data, and that many of its last
    arguments are results.

    ```mlir
    sched.schedule @copy(%from: memref<8xf32>, %to: memref<8xf32>) attributes {label = "copy"} {
      sched.alternative "library" {
        ...
      }
    }
    ```

    - sched_schedule_c1: It holds one or more alternatives, and nothing else.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<FunctionType>:$function_type,
                       StrAttr:$label, OptionalAttr<CommFuse_GroupsAttr>:$groups,
                       OptionalAttr<I64Attr>:$trial_results,
                       OptionalAttr<DictArrayAttr>:$arg_attrs,
                       OptionalAttr<DictArrayAttr>:$res_attrs);
  let regions = (region SizedRegion<1>:$body);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    static constexpr StringLiteral kInScratchAttr = "sched.in_scratch";

    ArrayRef<Type> getArgumentTypes() { return getFunctionType().getInputs(); }
    ArrayRef<Type> getResultTypes() { return {}; }
    Region *getCallableRegion() { return &getBody(); }
    int64_t getMembers() { return getGroups() ? getGroups()->getSize() : 1; }
  }];
}

def Sched_AlternativeOp : Sched_Op<"alternative", [
    HasParent<"ScheduleOp">, NoRegionArguments, NoTerminator, SingleBlock]> {
  let summary = "One way to run a schedule";
  let description = [{
    A call takes the first alternative that has its batch, and that the machine can
    run. One with a `channel` needs that channel's transport, and on a GPU one with
    a `collective` needs NCCL. All ranks of a group take the same.

    Tuning may prefer a `rival` that is faster, and any other in place of one that is
    wrong. Only tuning takes a `spare`. `variant` tells apart those of one name.

    ```mlir
    sched.alternative "sequence" up_to 32 {
      ...
    }
    ```

    - sched_alternative_c1: It has at most one `channel`.
    - sched_alternative_c2: At its end, `main` has awaited all steps on other queues.
    - sched_alternative_c3: It communicates only if its schedule has `groups`.
  }];
  let arguments = (ins StrAttr:$name, OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$up_to,
                       OptionalAttr<StrAttr>:$variant, UnitAttr:$spare, UnitAttr:$rival);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $name ($variant^)? (`up_to` $up_to^)? (`spare` $spare^)? (`rival` $rival^)? $region attr-dict
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// May be null.
    ChannelOp getChannel();
    /// The largest batch that it takes.
    int64_t getLimit();
  }];
}

def Sched_ExecuteOp : Sched_Op<"execute", [
    AttrSizedOperandSegments, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>,
    DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a schedule on tensors or buffers";
  let description = [{
    With `in_place`, the schedule may read and write every buffer. If the op gives
    a token, last among its results, it is only started. It then runs on a queue
    of its own until a `join`.

    ```mlir
    sched.execute @copy ins(%a : memref<8xf32>) outs(%b : memref<8xf32>)
    ```

    - sched_execute_c1: The schedule has an argument for each operand.
    - sched_execute_c2: The schedule of an op with a token uses only `main`.
  }];
  let arguments = (ins FlatSymbolRefAttr:$schedule, Variadic<AnyType>:$inputs,
                       Variadic<AnyShaped>:$outputs, UnitAttr:$in_place);
  let results = (outs Variadic<AnyTypeOf<[AnyRankedTensor, Sched_Token]>>:$results);
  let assemblyFormat = [{
    $schedule (`in_place` $in_place^)? (`ins` `(` $inputs^ `:` type($inputs) `)`)?
    (`outs` `(` $outputs^ `:` type($outputs) `)`)? attr-dict (`->` type($results)^)?
  }];
  let builders = [OpBuilder<(ins "ScheduleOp":$schedule, "ValueRange":$inputs,
                                 "ValueRange":$outputs)>];
  let extraClassDeclaration = [{
    MutableOperandRange getDpsInitsMutable() { return getOutputsMutable(); }
    /// Null unless it is only started.
    Value getToken();
    /// Replaces this by an op that is only started.
    ExecuteOp makeAsync(RewriterBase &rewriter);
  }];
}

def Sched_JoinOp : Sched_Op<"join", [
    AttrSizedOperandSegments, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Waits for an `execute` that was started";
  let description = [{
    It has the operands of that op, which keeps them untouched until here.

    - sched_join_c1: The token is an `execute`'s.
  }];
  let arguments = (ins Sched_Token:$token, Variadic<AnyType>:$inputs,
                       Variadic<AnyShaped>:$outputs);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = [{
    $token (`ins` `(` $inputs^ `:` type($inputs) `)`)?
    (`outs` `(` $outputs^ `:` type($outputs) `)`)? attr-dict (`->` type($results)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    MutableOperandRange getDpsInitsMutable() { return getOutputsMutable(); }
    ExecuteOp getStart() { return getToken().getDefiningOp<ExecuteOp>(); }
  }];
}

#endif // COMMFUSE_DIALECT_SCHED_SCHEDOPS_TD
