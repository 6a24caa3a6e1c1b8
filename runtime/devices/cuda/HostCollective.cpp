//===- HostCollective.cpp - A reference where there is no NCCL ------------===//

#include "devices/cuda/HostCollective.h"

#include "devices/cpu/Arithmetic.h"

namespace commfuse::runtime::cuda {

/// `chunks` are what each member has for this one.
static std::vector<std::byte>
combineChunks(const CollectiveCall &call, size_t part, size_t member,
              std::span<const std::byte *const> chunks) {
  const schema::Collective &spec = call.spec;
  size_t bytes = call.bytes(part);
  std::vector<std::byte> result;
  auto append = [&](const std::byte *chunk) {
    result.insert(result.end(), chunk, chunk + bytes);
  };
  switch (spec.pattern) {
  case schema::Pattern::AllGather:
  case schema::Pattern::AllToAll:
    std::ranges::for_each(chunks, append);
    break;
  case schema::Pattern::ReduceScatter:
  case schema::Pattern::AllReduce:
    result.resize(bytes);
    cpu::reduce(spec.type, spec.reduction, chunks, result.data(),
                call.elements(part));
    break;
  case schema::Pattern::Permute:
    if (size_t source = spec.sources[member]; source < chunks.size())
      append(chunks[source]);
    result.resize(bytes);
    break;
  case schema::Pattern::Broadcast:
    append(chunks[spec.root]);
    break;
  }
  return result;
}

PreparedStep prepareHostCollective(GpuContext &context, const Op &op,
                                   const schema::Step &step) {
  Membership group(op.groups, context.setup.bootstrap.rank);
  return withoutValue([&context, &step, group](const OpCall &given) {
    CollectiveCall call(given, step);
    Bootstrap &bootstrap = context.setup.bootstrap;
    bool isSplit = scatters(call.spec);
    for (size_t part = 0; part < call.parts; ++part) {
      size_t bytes = call.bytes(part);
      std::vector<std::byte> input(bytes * (isSplit ? group.size() : 1));
      context.monitor.awaitSetUp();
      context.gpu.download(input.data(), call.input(part), input.size());
      context.monitor.awaitCopy();
      std::vector<std::byte *> inputs = bootstrap.allGather(input.data());
      std::vector<const std::byte *> chunks;
      for (int rank : group.members)
        chunks.push_back(inputs[rank] + (isSplit ? group.index * bytes : 0));
      std::vector result = combineChunks(call, part, group.index, chunks);
      bootstrap.barrier();
      context.gpu.upload(call.result(part), result.data(), result.size());
    }
  });
}

} // namespace commfuse::runtime::cuda
