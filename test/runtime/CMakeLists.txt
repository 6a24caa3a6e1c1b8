function(commfuse_tiny_program name source device plan_hash)
  add_library(tiny-${name} MODULE ${source})
  target_compile_definitions(tiny-${name}
    PRIVATE DEVICE="${device}" PLAN_HASH="${plan_hash}" ${ARGN})
  set_target_properties(tiny-${name} PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(commfuse-runtime-tests tiny-${name})
endfunction()

function(commfuse_runtime_test name)
  add_executable(commfuse-${name}-tests ${ARGN})
  target_link_libraries(commfuse-${name}-tests PRIVATE
    commfuse_runtime_objects commfuse_sim_doubles commfuse_sim_rig GTest::gmock GTest::gtest_main)
  target_include_directories(commfuse-${name}-tests PRIVATE ../sim)
  target_compile_options(commfuse-${name}-tests PRIVATE -O0)
  add_test(NAME ${name} COMMAND commfuse-${name}-tests)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

commfuse_runtime_test(runtime
  ApiTest.cpp
  BlasLtDoubleTest.cpp
  CallersCommunicatorTest.cpp
  ContextTest.cpp
  GpuSetupTest.cpp
  NcclDoubleTest.cpp
  SteadyStateTest.cpp
  TinyRanks.cpp
  WindowTest.cpp
)
target_compile_definitions(commfuse-runtime-tests
  PRIVATE TINY_PROGRAM_DIR="${CMAKE_CURRENT_BINARY_DIR}")
if(COMMFUSE_BUILD_COMPILER)
  target_sources(commfuse-runtime-tests PRIVATE LoadingTest.cpp OwnStreamTest.cpp TwoNodeTest.cpp)
  foreach(name calls nodes)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/${name}.mlir)
    add_custom_command(OUTPUT tiny-${name}.so DEPENDS commfuse-compile ${source}
      COMMAND commfuse-compile ${source} --device cuda --target h100-sxm -o tiny-${name}.so)
    add_custom_target(tiny-${name} DEPENDS tiny-${name}.so)
    add_dependencies(commfuse-runtime-tests tiny-${name})
  endforeach()
endif()
commfuse_tiny_program(cpu TinyProgram.c cpu 01)
commfuse_tiny_program(other TinyProgram.c cpu 02)
commfuse_tiny_program(cuda TinyProgram.c cuda 03)
commfuse_tiny_program(multicast TinyProgram.c cuda 04 WANTS_MULTICAST)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(commfuse-mpi-abi-tests MpiAbiTest.cpp)
  target_link_libraries(commfuse-mpi-abi-tests
    PRIVATE commfuse_mpi MPI::MPI_CXX GTest::gtest_main)
  add_test(NAME mpi-abi COMMAND commfuse-mpi-abi-tests)
else()
  add_test(NAME mpi-abi COMMAND ${CMAKE_COMMAND} -E echo "skipped: there is no MPI")
  set_tests_properties(mpi-abi PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

find_package(CUDAToolkit 12 QUIET)
if(NOT TARGET CUDA::cublasLt OR NOT TARGET CUDA::cuda_driver)
  add_test(NAME nvidia-abi
    COMMAND ${CMAKE_COMMAND} -E echo "skipped: there is no CUDA toolkit")
  set_tests_properties(nvidia-abi PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

commfuse_runtime_test(nvidia-abi NvidiaAbiTest.cpp)
# The toolkit's stub of the driver lacks the name under which it is loaded.
set(driver ${CMAKE_CURRENT_BINARY_DIR}/driver/libcuda.so.1)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver)
file(CREATE_LINK ${CUDA_cuda_driver_LIBRARY} ${driver} SYMBOLIC)
target_link_libraries(commfuse-nvidia-abi-tests
  PRIVATE ${driver} CUDA::cublasLt)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  target_compile_definitions(commfuse-nvidia-abi-tests PRIVATE HAS_NCCL)
  target_include_directories(commfuse-nvidia-abi-tests
    SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(commfuse-nvidia-abi-tests PRIVATE ${NCCL_LIBRARY})
endif()
