//===- TableOps.cpp - Exchanges of tables, and embeddings -----------------===//

#include "devices/cuda/TableOps.h"

#include "core/Faults.h"

namespace commfuse::runtime::cuda {
namespace {

constexpr size_t kWarpSize = 32;

/// A warp for each slice of each member, as far as the kernel's grid goes.
size_t countBlocks(const Kernel &kernel, const Op &op, size_t slices) {
  size_t warps = kernel.spec.threads / kWarpSize;
  return std::clamp<size_t>(alignUp(slices * op.groupSize(), warps) / warps, 1,
                            kernel.spec.blocks);
}

} // namespace

PackedExchange::PackedExchange(Gpu &gpu, Allocations &memory,
                               const Kernels &kernels, const Op &op,
                               const schema::TableKernels &specs,
                               Membership membership,
                               abi::ExchangeParameters given,
                               Communicator *communicator, Await await)
    : gpu(gpu), op(op), group(std::move(membership)), parameters(given),
      communicator(communicator), await(std::move(await)),
      operands(memory, kernels, op, specs),
      headers(group.size() * op.exchange->headerBytes) {
  if (op.exchange->hasHeaders())
    count = kernels.load(getKernel(op, specs.count));
  pack = kernels.load(getKernel(op, specs.pack));
  if (!op.exchange->parts.empty())
    unpack = kernels.load(getKernel(op, specs.unpack));

  parameters.messageStride = op.exchange->mostMessageBytes;
  size_t boxBytes = multiplySizes(parameters.messageStride, group.size());
  Layout layout;
  size_t outbox = layout.add(boxBytes), inbox = layout.add(boxBytes),
         gathered = layout.add(headers.size() + 1);
  Address boxes = memory.allocate(layout.size());
  gpu.clear(boxes, layout.size());
  parameters.outbox = boxes + outbox;
  parameters.inbox = boxes + inbox;
  parameters.headers = boxes + gathered;
}

void PackedExchange::warmUp() {
  gatherHeaders();
  sentBytes.assign(group.size(), parameters.messageStride);
  receivedBytes = sentBytes;
  moveMessages();
}

void PackedExchange::gatherHeaders() {
  if (size_t bytes = parameters.headerBytes; communicator && bytes != 0)
    communicator->enqueueGather(op, parameters.headers + group.index * bytes,
                                parameters.headers, bytes, gpu.stream());
}

void PackedExchange::moveMessages() {
  if (communicator && parameters.messageStride != 0)
    communicator->enqueueMessages(op, parameters.outbox, sentBytes,
                                  parameters.inbox, receivedBytes,
                                  parameters.messageStride, gpu.stream());
}

void PackedExchange::start(const OpCall &call) {
  parameters.batch = call.batch;
  operands.set(call);
  if (count)
    operands.launch(*count, parameters,
                    countBlocks(*count, op, parameters.sliceCount));
  gatherHeaders();
  operands.launch(*pack, parameters,
                  countBlocks(*pack, op, parameters.sliceCount));
  isUnderWay = unpack.has_value();
  // A graph cannot wait for the counts.
  waitsForCounts = count && communicator && !gpu.isCapturing() &&
                   parameters.messageStride > abi::kMostPaddedBytes;
  if (!op.isAsync || !waitsForCounts)
    finish();
}

void PackedExchange::readSizes() {
  Headers counts(op, group.members, headers.data(), parameters.headerBytes);
  if (!headers.empty()) {
    await(op);
    gpu.download(headers.data(), parameters.headers, headers.size());
  }
  sentBytes.assign(group.size(), 0);
  receivedBytes = sentBytes;
  if (!headers.empty() && counts.findFault() != 0)
    return;
  for (int peer = 0; peer < group.size(); ++peer) {
    for (const abi::ExchangePart &part : op.exchange->parts) {
      sentBytes[peer] +=
          alignUp(counts.bytes(part, parameters.batch, group.index, peer),
                  abi::kTensorAlignment);
      receivedBytes[peer] +=
          alignUp(counts.bytes(part, parameters.batch, peer, group.index),
                  abi::kTensorAlignment);
    }
  }
}

void PackedExchange::finish() {
  if (!std::exchange(isUnderWay, false))
    return;
  if (headers.empty() || waitsForCounts) {
    readSizes();
  } else {
    sentBytes.assign(group.size(), parameters.messageStride);
    receivedBytes = sentBytes;
  }
  moveMessages();
  operands.launch(*unpack, parameters,
                  countBlocks(*unpack, op, parameters.sliceCount));
}

TableOps::TableOps(Gpu &gpu, const Kernels &kernels, const RankSetup &setup,
                   const Alarm &alarm)
    : gpu(gpu), kernels(kernels), setup(setup), fault(alarm.faultState()),
      memory(gpu), updated(setup.program.manifest, setup.bootstrap.rank),
      updateCounts(memory.upload(
          std::vector(updated.size() + 1, setup.options.earlierUpdates))),
      hostCounts(gpu, updated.size() + 1) {
  for (size_t number = 0; number < updated.size(); ++number)
    hostCounts[number] = setup.options.earlierUpdates;
}

void TableOps::report(nlohmann::json &object) const {
  updated.report(object,
                 [&](size_t number) { return hostCounts[number].load(); });
}

PreparedStep TableOps::prepareEmbeddings(const Op &op,
                                         const schema::TableKernels &specs) {
  int rank = setup.bootstrap.rank,
      member = Membership(op.embeddings->shards, rank).index;
  std::vector<abi::EmbeddingTable> tables;
  for (const EmbeddingSpec &spec : op.embeddings->tables)
    tables.push_back(spec.describeFor(member));
  std::vector<std::byte> arrays;
  auto append = [&](const auto &entry) {
    std::ranges::copy(std::as_bytes(std::span(&entry, 1)),
                      std::back_inserter(arrays));
  };
  std::ranges::for_each(tables, append);
  for (size_t table = 0;
       op.embeddings->stage != schema::Stage::Lookup && table < tables.size();
       ++table) {
    size_t number = updated.numberOf(op, table);
    append(abi::UpdateCounter{updateCounts + number * sizeof(uint64_t),
                              hostCounts.onGpu(number), number});
  }
  abi::EmbeddingParameters parameters{
      .op = setup.idOf(op),
      .rank = static_cast<uint64_t>(rank),
      .fault = fault,
      .tables = memory.upload(arrays),
      .tableCount = tables.size(),
      .blocksPerTable = getKernel(op, specs.main).blocks / tables.size()};
  return withoutValue([parameters,
                       operands = TableOperands(memory, kernels, op, specs),
                       kernel = kernels.load(getKernel(op, specs.main))](
                          const OpCall &call) mutable {
    operands.set(call);
    operands.launch(kernel, parameters, kernel.spec.blocks);
  });
}

abi::ExchangeParameters TableOps::describeExchange(const Op &op) {
  const ExchangeSpec &spec = *op.exchange;
  Membership group(op.groups, setup.bootstrap.rank);
  std::vector<abi::ExchangeSlice> slices;
  for (uint32_t part = 0; part < spec.parts.size(); ++part)
    for (uint32_t index = 0; index < spec.parts[part].slices; ++index)
      slices.push_back({part, index});
  return {.op = setup.idOf(op),
          .fault = fault,
          .index = static_cast<uint64_t>(group.index),
          .ranks = memory.upload(group.members),
          .tables = memory.upload(spec.tables),
          .tableCount = spec.tables.size(),
          .parts = memory.upload(spec.parts),
          .partCount = spec.parts.size(),
          .slices = memory.upload(slices),
          .sliceCount = slices.size(),
          .headerBytes = spec.headerBytes};
}

PreparedStep TableOps::prepareOnChannel(const Op &op,
                                        const schema::TableKernels &specs,
                                        const Channel &channel) {
  abi::ExchangeParameters parameters = describeExchange(op);
  return withoutValue([parameters, &channel,
                       operands = TableOperands(memory, kernels, op, specs),
                       kernel = kernels.loadSpinning(getKernel(
                           op, specs.main))](const OpCall &call) mutable {
    parameters.view = channel.view();
    parameters.batch = call.batch;
    operands.set(call);
    operands.launch(kernel, parameters,
                    countBlocks(kernel, call.op, parameters.sliceCount));
  });
}

PreparedStep TableOps::preparePacked(const Op &op,
                                     const schema::TableKernels &specs,
                                     Communicator *communicator,
                                     PackedExchange::Await await) {
  PackedExchange &exchange =
      packed
          .try_emplace(op.index, gpu, memory, kernels, op, specs,
                       Membership(op.groups, setup.bootstrap.rank),
                       describeExchange(op), communicator, std::move(await))
          .first->second;
  return withoutValue(std::bind_front(&PackedExchange::start, &exchange));
}

void TableOps::finish(const Op &op) {
  if (auto found = packed.find(op.index); found != packed.end())
    found->second.finish();
}

void TableOps::warmUp() {
  setup.bootstrap.barrier();
  for (auto &[index, exchange] : packed)
    exchange.warmUp();
  setup.bootstrap.barrier();
}

} // namespace commfuse::runtime::cuda
