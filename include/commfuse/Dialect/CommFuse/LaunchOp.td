//===- LaunchOp.td - The lowered form ----------------------*- tablegen -*-===//

#ifndef COMMFUSE_DIALECT_COMMFUSE_LAUNCHOP_TD
#define COMMFUSE_DIALECT_COMMFUSE_LAUNCHOP_TD

include "commfuse/Dialect/CommFuse/CommFuseBase.td"
include "mlir/Interfaces/DestinationStyleOpInterface.td"

def CommFuse_KernelAttr : CommFuse_Attr<"Kernel", "kernel"> {
  let summary = "A GPU kernel and how to launch it";
  let parameters = (ins "StringAttr":$symbol, "int64_t":$blocks,
                        "int64_t":$threads, "int64_t":$sharedBytes,
                        DefaultValuedParameter<"int64_t", "1">:$cluster,
                        OptionalParameter<"ArrayAttr">:$tensorMaps);
  let builders = [AttrBuilderWithInferredContext<
      (ins "StringAttr":$symbol, "int64_t":$blocks, "int64_t":$threads), [{
    return $_get(symbol.getContext(), symbol, blocks, threads, 0, 1, ArrayAttr());
  }]>];
  let assemblyFormat = "`<` struct(params) `>`";
}

def CommFuse_TensorMapAttr : CommFuse_Attr<"TensorMap", "tensor_map"> {
  let summary = "How a kernel's TMA loads see one of its operands";
  let description = [{
    docs/program-format.md describes the fields.
  }];
  let parameters = (ins "StringAttr":$source, "int64_t":$gemm,
                        "int64_t":$matrices, "int64_t":$rows, "int64_t":$columns,
                        "int64_t":$boxRows, "int64_t":$boxColumns, "bool":$varies);
  let assemblyFormat = "`<` struct(params) `>`";
}

def CommFuse_ChannelAttr : CommFuse_Attr<"Channel", "channel"> {
  let summary = "The memory between the ranks that a kernel needs";
  let parameters = (ins "StringAttr":$family, "int64_t":$dataBytes,
                        "bool":$symmetricScratch);
  let assemblyFormat = "`<` struct(params) `>`";
}

def CommFuse_RunAttr : CommFuse_Attr<"Run", "run"> {
  let summary = "How much of a chunk lies together before the next member's";
  let parameters = (ins "int64_t":$elements, "bool":$varies);
  let assemblyFormat = "`<` struct(params) `>`";
}

def CommFuse_NormAttr : CommFuse_Attr<"Norm", "norm"> {
  let summary = "The RMSNorm after an all-reduce";
  let parameters = (ins "int64_t":$columns, "FloatAttr":$epsilon);
  let assemblyFormat = "`<` struct(params) `>`";
}

def CommFuse_LaunchOp : CommFuse_Op<"launch", [
    AttrSizedOperandSegments, DestinationStyleOpInterface,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "One call of the runtime";
  let description = [{
    What the other ops become on the way to `program.so`: an entry of the
    manifest's table with its operands, as tensors or buffers. It is not meant
    as input. `chunk` is what a copy moves, or what one member passes to one
    other; a collective's chunks lie one after another. With `varies`, `chunk`
    and `products` are those of the largest batch. A launch with a `token` is
    only started. The `wait` with that token has the same operands, which keeps
    them untouched until then.

    `tables` are the transfers or embeddings of a table op, and `shards` the
    groups of an embedding op. `direct` marks the results that peers write.

    ```mlir
    commfuse.launch copy ins(%a : memref<8xf32>) outs(%b : memref<8xf32>)
        {chunk = tensor<8xf32>}
    ```

    - launch_c1: Exactly the kinds that communicate have `groups`.
    - launch_c2: Exactly the kinds that multiply have `products`.
    - launch_c3: Table ops have `tables`. Copies, and the other kinds that
      communicate, have a `chunk`.
    - launch_c4: An all-reduce has `parts`, `algorithms` and a `reduction`.
  }];
  let arguments = (ins CommFuse_LaunchKind:$kind,
      Variadic<AnyType>:$inputs, Variadic<AnyShaped>:$outputs,
      OptionalAttr<CommFuse_GroupsAttr>:$groups,
      OptionalAttr<CommFuse_Reduction>:$reduction,
      OptionalAttr<TypeAttrOf<AnyStaticShapeTensor>>:$chunk,
      OptionalAttr<TypedArrayAttrBase<CommFuse_ProductAttr, "products">>:$products,
      OptionalAttr<CommFuse_TileAttr>:$tile,
      OptionalAttr<CommFuse_KernelAttr>:$kernel,
      OptionalAttr<CommFuse_KernelAttr>:$acquire,
      OptionalAttr<CommFuse_KernelAttr>:$collect,
      OptionalAttr<CommFuse_KernelAttr>:$without_multicast,
      OptionalAttr<CommFuse_KernelAttr>:$norm_alone,
      OptionalAttr<CommFuse_ChannelAttr>:$channel,
      OptionalAttr<CommFuse_RunAttr>:$input_run,
      OptionalAttr<CommFuse_RunAttr>:$result_run,
      OptionalAttr<DenseI64ArrayAttr>:$parts,
      OptionalAttr<CommFuse_AlgorithmsAttr>:$algorithms,
      OptionalAttr<CommFuse_NormAttr>:$norm,
      OptionalAttr<I64Attr>:$token,
      OptionalAttr<ArrayAttr>:$tables,
      OptionalAttr<CommFuse_GroupsAttr>:$shards,
      OptionalAttr<DenseBoolArrayAttr>:$direct,
      OptionalAttr<DictionaryAttr>:$table_kernels,
      UnitAttr:$peer, UnitAttr:$required, UnitAttr:$varies);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = [{
    $kind (`ins` `(` $inputs^ `:` type($inputs) `)`)?
    (`outs` `(` $outputs^ `:` type($outputs) `)`)? attr-dict
    (`->` type($results)^)?
  }];
  let builders = [OpBuilder<(ins "LaunchKind":$kind, "ValueRange":$inputs,
                                 "ValueRange":$outputs)>];
  let extraClassDeclaration = [{
    MutableOperandRange getDpsInitsMutable() { return getOutputsMutable(); }
    SmallVector<ProductAttr> getProductList();
    RankedTensorType getChunkType() { return cast<RankedTensorType>(*getChunk()); }
    bool returnsGathered();
    bool isTableOp() { return getKind() >= LaunchKind::AllToAllV; }
  }];
  let hasVerifier = 1;
}

#endif // COMMFUSE_DIALECT_COMMFUSE_LAUNCHOP_TD
