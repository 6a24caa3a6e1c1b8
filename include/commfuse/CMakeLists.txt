include_directories(${PROJECT_SOURCE_DIR}/include ${MLIR_INCLUDE_DIRS})
foreach(layer Dialect/CommFuse Dialect/Sched Dialect/Tile Transforms Conversion)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${layer})
endforeach()

set(LLVM_TARGET_DEFINITIONS Dialect/CommFuse/CommFuseOps.td)
mlir_tablegen(Dialect/CommFuse/CommFuseOps.h.inc -gen-op-decls)
mlir_tablegen(Dialect/CommFuse/CommFuseOps.cpp.inc -gen-op-defs)
mlir_tablegen(Dialect/CommFuse/CommFuseDialect.h.inc -gen-dialect-decls -dialect=commfuse)
mlir_tablegen(Dialect/CommFuse/CommFuseDialect.cpp.inc -gen-dialect-defs -dialect=commfuse)
mlir_tablegen(Dialect/CommFuse/CommFuseEnums.h.inc -gen-enum-decls)
mlir_tablegen(Dialect/CommFuse/CommFuseEnums.cpp.inc -gen-enum-defs)
mlir_tablegen(Dialect/CommFuse/CommFuseAttrs.h.inc -gen-attrdef-decls)
mlir_tablegen(Dialect/CommFuse/CommFuseAttrs.cpp.inc -gen-attrdef-defs)
mlir_tablegen(Dialect/CommFuse/CommFuseTypes.h.inc -gen-typedef-decls)
mlir_tablegen(Dialect/CommFuse/CommFuseTypes.cpp.inc -gen-typedef-defs)

set(LLVM_TARGET_DEFINITIONS Dialect/CommFuse/CommFuseBase.td)
mlir_tablegen(Dialect/CommFuse/CommFuseInterfaces.h.inc -gen-op-interface-decls)
mlir_tablegen(Dialect/CommFuse/CommFuseInterfaces.cpp.inc -gen-op-interface-defs)

set(LLVM_TARGET_DEFINITIONS Transforms/Passes.td)
mlir_tablegen(Transforms/Passes.h.inc -gen-pass-decls -name CommFuseTransforms)

set(LLVM_TARGET_DEFINITIONS Conversion/Passes.td)
mlir_tablegen(Conversion/Passes.h.inc -gen-pass-decls -name CommFuseConversion)

add_public_tablegen_target(CommFuseGenerated)
