include_directories(${PROJECT_SOURCE_DIR}/include ${MLIR_INCLUDE_DIRS})
foreach(layer Dialect Transforms Conversion)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${layer})
endforeach()

set(LLVM_TARGET_DEFINITIONS Dialect/CommFuseOps.td)
mlir_tablegen(Dialect/CommFuseOps.h.inc -gen-op-decls)
mlir_tablegen(Dialect/CommFuseOps.cpp.inc -gen-op-defs)
mlir_tablegen(Dialect/CommFuseDialect.h.inc -gen-dialect-decls -dialect=commfuse)
mlir_tablegen(Dialect/CommFuseDialect.cpp.inc -gen-dialect-defs -dialect=commfuse)
mlir_tablegen(Dialect/CommFuseEnums.h.inc -gen-enum-decls)
mlir_tablegen(Dialect/CommFuseEnums.cpp.inc -gen-enum-defs)
mlir_tablegen(Dialect/CommFuseAttrs.h.inc -gen-attrdef-decls)
mlir_tablegen(Dialect/CommFuseAttrs.cpp.inc -gen-attrdef-defs)
mlir_tablegen(Dialect/CommFuseTypes.h.inc -gen-typedef-decls)
mlir_tablegen(Dialect/CommFuseTypes.cpp.inc -gen-typedef-defs)

set(LLVM_TARGET_DEFINITIONS Dialect/CommFuseBase.td)
mlir_tablegen(Dialect/CommFuseInterfaces.h.inc -gen-op-interface-decls)
mlir_tablegen(Dialect/CommFuseInterfaces.cpp.inc -gen-op-interface-defs)

set(LLVM_TARGET_DEFINITIONS Transforms/Passes.td)
mlir_tablegen(Transforms/Passes.h.inc -gen-pass-decls -name CommFuseTransforms)

set(LLVM_TARGET_DEFINITIONS Conversion/Passes.td)
mlir_tablegen(Conversion/Passes.h.inc -gen-pass-decls -name CommFuseConversion)

add_public_tablegen_target(CommFuseGenerated)
