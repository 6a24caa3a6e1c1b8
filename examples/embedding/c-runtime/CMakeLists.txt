cmake_minimum_required(VERSION 3.25)
project(Sum LANGUAGES C)

find_package(CommFuse 0.1 REQUIRED COMPONENTS Runtime)

find_package(MPI COMPONENTS C)
if(MPI_FOUND)
  add_executable(sum-mpi sum-mpi.c)
  target_link_libraries(sum-mpi PRIVATE CommFuse::Runtime MPI::MPI_C)
endif()

find_package(CUDAToolkit)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  find_package(Threads REQUIRED)
  add_executable(sum-nccl sum-nccl.c)
  target_include_directories(sum-nccl PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(sum-nccl
    PRIVATE CommFuse::Runtime CUDA::cudart ${NCCL_LIBRARY} Threads::Threads)
endif()
