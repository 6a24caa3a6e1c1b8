add_library(commfuse_sim STATIC
  Simulator.cpp
  driver/DeviceEntries.cpp
  driver/KernelEntries.cpp
  driver/MemoryEntries.cpp
  driver/Module.cpp
  driver/Session.cpp
  driver/StreamEntries.cpp
  driver/TensorMapEntries.cpp
  isa/Atomics.cpp
  isa/BitOperations.cpp
  isa/BulkCopies.cpp
  isa/ClusterInstructions.cpp
  isa/Comparisons.cpp
  isa/Conversions.cpp
  isa/CpAsync.cpp
  isa/Decoder.cpp
  isa/FloatArithmetic.cpp
  isa/Floats.cpp
  isa/Fragments.cpp
  isa/IntegerArithmetic.cpp
  isa/KernelBuilder.cpp
  isa/LoadsAndStores.cpp
  isa/MBarrierInstructions.cpp
  isa/Moves.cpp
  isa/Multimem.cpp
  isa/Reduction.cpp
  isa/SpecialRegisters.cpp
  isa/Symbols.cpp
  isa/Synchronization.cpp
  isa/ThreadMemory.cpp
  isa/WarpExchanges.cpp
  isa/WarpMatrices.cpp
  isa/WarpgroupInstructions.cpp
  machine/Accumulators.cpp
  machine/AsyncCopies.cpp
  machine/Barriers.cpp
  machine/Block.cpp
  machine/Cluster.cpp
  machine/Counters.cpp
  machine/Gpu.cpp
  machine/Launch.cpp
  machine/MBarriers.cpp
  machine/Machine.cpp
  machine/Memory.cpp
  machine/Operations.cpp
  machine/SpinDetector.cpp
  machine/Stream.cpp
  machine/Warp.cpp
  machine/Warpgroup.cpp
  machine/World.cpp
  ptx/Lexer.cpp
  ptx/Parser.cpp
  ptx/Syntax.cpp
  ptx/Type.cpp
  race/Clock.cpp
  race/Shadow.cpp
  race/Signals.cpp
)
target_link_libraries(commfuse_sim PUBLIC commfuse_runtime_options)
# Results must not depend on whether the host can fuse a multiply and an add.
target_compile_options(commfuse_sim PRIVATE -ffp-contract=off)
# The files are many and small, so most of the time would go on their headers.
set_target_properties(commfuse_sim PROPERTIES UNITY_BUILD ON
                                              UNITY_BUILD_BATCH_SIZE 16)
