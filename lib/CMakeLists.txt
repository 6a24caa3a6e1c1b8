commfuse_library(CommFuseSupport Support/Input.cpp)

commfuse_library(CommFuseDialect
  Dialect/CommFuse/AllReduceOps.cpp
  Dialect/CommFuse/AsyncOps.cpp
  Dialect/CommFuse/Batch.cpp
  Dialect/CommFuse/CollectiveOps.cpp
  Dialect/CommFuse/CommFuseAttrs.cpp
  Dialect/CommFuse/CommFuseDialect.cpp
  Dialect/CommFuse/CommFuseOps.cpp
  Dialect/CommFuse/GemmOps.cpp
  Dialect/CommFuse/GemmPatterns.cpp
  Dialect/CommFuse/LaunchOp.cpp
  Dialect/CommFuse/LinalgMatchers.cpp
  Dialect/CommFuse/Shapes.cpp
  Dialect/CommFuse/TableOps.cpp
  Dialect/CommFuse/TableSyntax.cpp)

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
  Transforms/Check/BoundSizes.cpp
  Transforms/Check/CheckProgram.cpp
  Transforms/Fuse/ChooseCollectives.cpp
  Transforms/Fuse/ChooseGemmKernels.cpp
  Transforms/Decision.cpp
  Transforms/Normalize/Elementwise.cpp
  Transforms/Fuse/FuseAllGatherGemm.cpp
  Transforms/Fuse/FuseGemmReduceScatter.cpp
  Transforms/Normalize/FuseNorm.cpp
  Transforms/Fuse/FusionPolicy.cpp
  Transforms/Fuse/GroupAllToAlls.cpp
  Transforms/Schedule/OverlapCollectives.cpp
  Transforms/Fuse/Partitions.cpp
  Transforms/Schedule/PipelineEmbeddings.cpp
  Transforms/Normalize/Parts.cpp
  Transforms/Normalize/Rearrangement.cpp
  Transforms/Normalize/ReorderRows.cpp
  Transforms/Normalize/RewriteAllReduces.cpp
  Transforms/Normalize/RewriteGathersAndScatters.cpp
  Transforms/Normalize/ScalarTrace.cpp
  Transforms/Schedule/Schedule.cpp
  Transforms/Normalize/SeeThroughViews.cpp
  Transforms/Schedule/SparseStages.cpp
  Transforms/Normalize/TransposeProducts.cpp
  LINK CommFuseCostModel)

commfuse_library(CommFuseConversion
  Conversion/CommFuseToSched/CommFuseToSched.cpp
  Conversion/CommFuseToSched/ExpandSwitches.cpp
  Transforms/Bufferize/HostLoads.cpp
  Transforms/Bufferize/LegalizeBuffers.cpp
  Conversion/CommFuseToSched/LowerAllReduces.cpp
  Conversion/CommFuseToSched/LowerTables.cpp
  Transforms/Bufferize/PlanArenas.cpp
  Transforms/Bufferize/PrepareBufferization.cpp
  Transforms/Bufferize/WidenSums.cpp
  Conversion/SchedToLLVM/SchedToLLVM.cpp
  Conversion/SchedToLLVM/ExpandMath.cpp
  Conversion/SchedToLLVM/Manifest.cpp
  Conversion/SchedToLLVM/TableManifest.cpp
  Conversion/SchedToTile/AllReduceData.cpp
  Conversion/SchedToTile/AllReduceKernels.cpp
  Target/Sm90/AsyncProxy.cpp
  Conversion/SchedToTile/Channel.cpp
  Conversion/SchedToTile/CollectiveKernels.cpp
  Conversion/SchedToTile/SchedToTile.cpp
  Conversion/LinalgToKernels/Distribution.cpp
  Conversion/SchedToTile/EmbeddingKernels.cpp
  Conversion/SchedToTile/Epilogue.cpp
  Conversion/SchedToTile/ExchangeKernels.cpp
  Conversion/CommFuseToSched/FuseEpilogues.cpp
  Conversion/SchedToTile/GemmTraffic.cpp
  Conversion/SchedToTile/KernelBuilder.cpp
  Target/Sm80/MmaSyncGemm.cpp
  Conversion/LinalgToKernels/OutlineKernels.cpp
  Conversion/SchedToTile/Reduce.cpp
  Target/Sm80/SwizzledTile.cpp
  Conversion/SchedToTile/TableKernel.cpp
  Conversion/SchedToTile/TileQueue.cpp
  Target/Sm90/WgmmaGemm.cpp
  Conversion/Import/LinalgToCommFuse.cpp
  Conversion/Import/Products.cpp
  Conversion/Import/ShardToCommFuse.cpp
  LINK CommFuseDialect)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Report/PlanPage.html)
file(READ Report/PlanPage.html page)
file(CONFIGURE CONTENT "R\"page(@page@)page\"" @ONLY
  OUTPUT ${PROJECT_BINARY_DIR}/include/commfuse/Report/PlanPage.inc)

commfuse_library(CommFusePipelines
  Transforms/Check/CheckInlinedSize.cpp
  Pipelines/CodeGen.cpp
  Pipelines/Compile.cpp
  Pipelines/HostCodeGen.cpp
  Pipelines/KernelCodeGen.cpp
  Conversion/SchedToLLVM/OutlineLoops.cpp
  Pipelines/Pipelines.cpp
  Report/Plan.cpp
  Report/PlanCharts.cpp
  Report/PlanPage.cpp
  Report/PlanThresholds.cpp
  Pipelines/Registration.cpp
  Pipelines/Source.cpp
  Pipelines/$<IF:$<BOOL:${COMMFUSE_SELF_CONTAINED}>,Bundled,System>Linker.cpp
  LINK CommFuseConversion CommFuseTransforms)
