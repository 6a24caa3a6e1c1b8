cmake_minimum_required(VERSION 3.25)
# LLVM's package probes the system with the C compiler.
project(MyOpt LANGUAGES C CXX)

find_package(CommFuse 0.1 REQUIRED)

add_executable(my-opt my-opt.cpp)
target_link_libraries(my-opt PRIVATE CommFuse::MLIR)
