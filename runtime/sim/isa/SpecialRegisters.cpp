//===- SpecialRegisters.cpp - Registers that tell a thread where it is ----===//

#include "sim/machine/Launch.h"

namespace commfuse::runtime::sim {

template <unsigned Axis>
static uint64_t threadIndex(const Warp &warp, unsigned lane) {
  return positionIn(warp.block.launch.shape.block,
                    warp.index * kWarpSize + lane)[Axis];
}

template <unsigned Axis>
static uint64_t blockIndex(const Warp &warp, unsigned) {
  return positionIn(warp.block.launch.shape.grid, warp.block.index)[Axis];
}

template <Dim3 LaunchShape::*Dims, unsigned Axis>
static uint64_t extent(const Warp &warp, unsigned) {
  return (warp.block.launch.shape.*Dims)[Axis];
}

static uint64_t clusterSize(const Warp &warp, unsigned) {
  return warp.block.launch.clusterSize();
}

static uint64_t rankInCluster(const Warp &warp, unsigned) {
  return warp.block.index % warp.block.launch.clusterSize();
}

template <SpecialRegister InBlocks>
static uint64_t inClusters(const Warp &warp, unsigned lane) {
  return InBlocks(warp, lane) / warp.block.launch.clusterSize();
}

SpecialRegister findSpecialRegister(std::string_view name) {
  constexpr auto block = &LaunchShape::block, grid = &LaunchShape::grid;
  static const std::map<std::string_view, SpecialRegister> registers = {
      {"%tid.x", threadIndex<0>},
      {"%tid.y", threadIndex<1>},
      {"%tid.z", threadIndex<2>},
      {"%ctaid.x", blockIndex<0>},
      {"%ctaid.y", blockIndex<1>},
      {"%ctaid.z", blockIndex<2>},
      {"%ntid.x", extent<block, 0>},
      {"%ntid.y", extent<block, 1>},
      {"%ntid.z", extent<block, 2>},
      {"%nctaid.x", extent<grid, 0>},
      {"%nctaid.y", extent<grid, 1>},
      {"%nctaid.z", extent<grid, 2>},
      {"%cluster_ctarank", rankInCluster},
      {"%cluster_ctaid.x", rankInCluster},
      {"%cluster_nctarank", clusterSize},
      {"%cluster_nctaid.x", clusterSize},
      {"%clusterid.x", inClusters<blockIndex<0>>},
      {"%clusterid.y", blockIndex<1>},
      {"%clusterid.z", blockIndex<2>},
      {"%nclusterid.x", inClusters<extent<grid, 0>>},
      {"WARP_SZ", [](const Warp &, unsigned) -> uint64_t { return kWarpSize; }},
      {"%laneid", [](const Warp &, unsigned lane) -> uint64_t { return lane; }},
      {"%lanemask_lt",
       [](const Warp &, unsigned lane) -> uint64_t {
         return maskOf(lane) - 1;
       }},
      {"%warpid",
       [](const Warp &warp, unsigned) -> uint64_t { return warp.index; }},
      {"%smid",
       [](const Warp &warp, unsigned) -> uint64_t {
         return warp.block.multiprocessor;
       }},
      {"%dynamic_smem_size", [](const Warp &warp, unsigned) {
         return warp.block.launch.shape.dynamicSharedBytes;
       }}};
  auto found = registers.find(name);
  return found == registers.end() ? nullptr : found->second;
}

} // namespace commfuse::runtime::sim
