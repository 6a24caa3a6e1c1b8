//===- TileBase.td - The dialect ---------------------------*- tablegen -*-===//

#ifndef COMMFUSE_DIALECT_TILE_TILEBASE_TD
#define COMMFUSE_DIALECT_TILE_TILEBASE_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::mlir::commfuse::tile";
  let summary = "Synchronization and peer access inside a kernel";
  let description = [{
    The kernel generators write their arithmetic and their tensor-core
    instructions in the `llvm` and `nvvm` dialects. They use these ops for all
    that involves another thread, block or GPU. A `view` is the address of an
    `abi::ChannelView`. This dialect is not meant as input, and may change.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
}

def Tile_Area : I32EnumAttr<"Area", "a part of a member's memory", [
    I32EnumAttrCase<"Control", 0, "control">, I32EnumAttrCase<"Data", 1, "data">,
    I32EnumAttrCase<"Failure", 2, "failure">]> {
  let cppNamespace = "::mlir::commfuse::tile";
}

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

#endif // COMMFUSE_DIALECT_TILE_TILEBASE_TD
