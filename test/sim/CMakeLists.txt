add_library(commfuse_sim_rig STATIC Rig.cpp)
target_link_libraries(commfuse_sim_rig PUBLIC commfuse_sim)
set_target_properties(commfuse_sim_rig PROPERTIES POSITION_INDEPENDENT_CODE ON)

# The pytest files load this.
add_library(commfuse_sim_rig_c MODULE RigLibrary.cpp)
target_link_libraries(commfuse_sim_rig_c PRIVATE commfuse_sim_rig)

add_executable(commfuse-sim-tests
  BulkCopyTest.cpp
  ClusterTest.cpp
  CounterTest.cpp
  DriverTest.cpp
  FaultTest.cpp
  MBarrierTest.cpp
  MultimemTest.cpp
  RaceTest.cpp
  ScheduleTest.cpp
  Snippet.cpp
  WaitTest.cpp
  WarpgroupTest.cpp
)
target_link_libraries(commfuse-sim-tests
  PRIVATE commfuse_sim_rig GTest::gmock GTest::gtest_main)
# Tests gain nothing from optimisation, which would triple their build time.
target_compile_options(commfuse-sim-tests PRIVATE -O0)
set_target_properties(commfuse-sim-tests PROPERTIES UNITY_BUILD ON
                                                    UNITY_BUILD_BATCH_SIZE 0)
add_test(NAME sim COMMAND commfuse-sim-tests)
