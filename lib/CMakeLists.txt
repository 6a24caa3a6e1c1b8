commfuse_library(CommFuseSupport Support/Input.cpp)

commfuse_library(CommFuseDialect
  Dialect/AllReduceOps.cpp
  Dialect/AsyncOps.cpp
  Dialect/Batch.cpp
  Dialect/CollectiveOps.cpp
  Dialect/CommFuseAttrs.cpp
  Dialect/CommFuseDialect.cpp
  Dialect/CommFuseOps.cpp
  Dialect/GemmOps.cpp
  Dialect/GemmPatterns.cpp
  Dialect/LaunchOp.cpp
  Dialect/LinalgMatchers.cpp
  Dialect/Shapes.cpp
  Dialect/TableOps.cpp
  Dialect/TableSyntax.cpp)

# The profiles in targets/ are compiled in, so the tools need no data files.
file(GLOB profiles CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/targets/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${profiles})
foreach(profile ${profiles})
  cmake_path(GET profile STEM name)
  file(READ ${profile} json)
  string(APPEND table "{\"${name}\", R\"json(${json})json\"},\n")
endforeach()
file(CONFIGURE CONTENT "@table@" @ONLY
  OUTPUT ${PROJECT_BINARY_DIR}/include/commfuse/CostModel/BuiltInProfiles.inc)

commfuse_library(CommFuseCostModel
  CostModel/AllReduces.cpp
  CostModel/Collectives.cpp
  CostModel/CostModel.cpp
  CostModel/IndependentWork.cpp
  CostModel/Kernels.cpp
  CostModel/Layout.cpp
  CostModel/Tables.cpp
  CostModel/TableTimeline.cpp
  CostModel/TargetProfile.cpp
  CostModel/Tiles.cpp
  CostModel/Timeline.cpp
  LINK CommFuseDialect CommFuseSupport)

commfuse_library(CommFuseTransforms
  Transforms/BoundSizes.cpp
  Transforms/CheckProgram.cpp
  Transforms/ChooseCollectives.cpp
  Transforms/ChooseGemmKernels.cpp
  Transforms/Decision.cpp
  Transforms/Elementwise.cpp
  Transforms/FuseAllGatherGemm.cpp
  Transforms/FuseGemmReduceScatter.cpp
  Transforms/FuseNorm.cpp
  Transforms/FusionPolicy.cpp
  Transforms/GroupAllToAlls.cpp
  Transforms/OverlapCollectives.cpp
  Transforms/Partitions.cpp
  Transforms/PipelineEmbeddings.cpp
  Transforms/Parts.cpp
  Transforms/Rearrangement.cpp
  Transforms/ReorderRows.cpp
  Transforms/RewriteAllReduces.cpp
  Transforms/RewriteGathersAndScatters.cpp
  Transforms/ScalarTrace.cpp
  Transforms/Schedule.cpp
  Transforms/SeeThroughViews.cpp
  Transforms/SparseStages.cpp
  Transforms/TurnProducts.cpp
  LINK CommFuseCostModel)

commfuse_library(CommFuseConversion
  Conversion/Buffers/CommFuseToLaunches.cpp
  Conversion/Buffers/ExpandSwitches.cpp
  Conversion/Buffers/HostLoads.cpp
  Conversion/Buffers/LegalizeBuffers.cpp
  Conversion/Buffers/LowerAllReduces.cpp
  Conversion/Buffers/LowerTables.cpp
  Conversion/Buffers/PlanArenas.cpp
  Conversion/Buffers/PrepareBufferization.cpp
  Conversion/Buffers/WidenSums.cpp
  Conversion/CommFuseToLLVM/CommFuseToLLVM.cpp
  Conversion/CommFuseToLLVM/ExpandMath.cpp
  Conversion/CommFuseToLLVM/Manifest.cpp
  Conversion/CommFuseToLLVM/TableManifest.cpp
  Conversion/CommFuseToNVVM/AllReduceData.cpp
  Conversion/CommFuseToNVVM/AllReduceKernels.cpp
  Conversion/CommFuseToNVVM/AsyncProxy.cpp
  Conversion/CommFuseToNVVM/Channel.cpp
  Conversion/CommFuseToNVVM/CollectiveKernels.cpp
  Conversion/CommFuseToNVVM/CommFuseToNVVM.cpp
  Conversion/CommFuseToNVVM/Distribution.cpp
  Conversion/CommFuseToNVVM/EmbeddingKernels.cpp
  Conversion/CommFuseToNVVM/Epilogue.cpp
  Conversion/CommFuseToNVVM/ExchangeKernels.cpp
  Conversion/CommFuseToNVVM/FuseEpilogues.cpp
  Conversion/CommFuseToNVVM/GemmTraffic.cpp
  Conversion/CommFuseToNVVM/KernelBuilder.cpp
  Conversion/CommFuseToNVVM/MmaSyncGemm.cpp
  Conversion/CommFuseToNVVM/OutlineKernels.cpp
  Conversion/CommFuseToNVVM/Reduce.cpp
  Conversion/CommFuseToNVVM/SwizzledTile.cpp
  Conversion/CommFuseToNVVM/TableKernel.cpp
  Conversion/CommFuseToNVVM/TileQueue.cpp
  Conversion/CommFuseToNVVM/WgmmaGemm.cpp
  Conversion/Import/LinalgToCommFuse.cpp
  Conversion/Import/Products.cpp
  Conversion/Import/ShardToCommFuse.cpp
  LINK CommFuseDialect)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Pipelines/PlanPage.html)
file(READ Pipelines/PlanPage.html page)
file(CONFIGURE CONTENT "R\"page(@page@)page\"" @ONLY
  OUTPUT ${PROJECT_BINARY_DIR}/include/commfuse/Pipelines/PlanPage.inc)

commfuse_library(CommFusePipelines
  Pipelines/CheckInlinedSize.cpp
  Pipelines/CodeGen.cpp
  Pipelines/Compile.cpp
  Pipelines/HostCodeGen.cpp
  Pipelines/KernelCodeGen.cpp
  Pipelines/OutlineLoops.cpp
  Pipelines/Pipelines.cpp
  Pipelines/Plan.cpp
  Pipelines/PlanCharts.cpp
  Pipelines/PlanPage.cpp
  Pipelines/PlanThresholds.cpp
  Pipelines/Registration.cpp
  Pipelines/Source.cpp
  Pipelines/$<IF:$<BOOL:${COMMFUSE_SELF_CONTAINED}>,Bundled,System>Linker.cpp
  LINK CommFuseConversion CommFuseTransforms)
