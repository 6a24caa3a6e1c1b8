cmake_minimum_required(VERSION 3.25)
project(CommFuseRuntime LANGUAGES CXX)

find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# What every part of the runtime, and its unit tests, compile with.
add_library(commfuse_runtime_options INTERFACE)
target_compile_features(commfuse_runtime_options INTERFACE cxx_std_20)
target_include_directories(commfuse_runtime_options INTERFACE . include)
target_link_libraries(commfuse_runtime_options
  INTERFACE nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(sim)
