//===- NetworkChannel.cpp - A group that spans hosts ----------------------===//

#include "transports/mpi/NetworkChannel.h"

#include "transports/shm/Channel.h"

namespace commfuse::runtime::cpu {

NetworkChannel::NetworkChannel(const RankSetup &setup, Membership membership,
                               int tag, size_t mostBytes)
    : group(std::move(membership)), network(*setup.network), setup(setup),
      tag(tag), stride(alignUp(kHeaderBytes + mostBytes, Layout::kAlignment)) {
  size_t bytes = multiplySizes(2 * stride, group.size());
  checkFitsInMemory(bytes, "the buffers between hosts");
  buffer = network.allocate(bytes);
  std::byte *memory = buffer->data();
  for (int member = 0; member < group.size(); ++member, memory += 2 * stride)
    links.push_back({memory, memory + stride});
}

void NetworkChannel::open(const OpCall &call) {
  currentOp = &call.op;
  current = {setup.idOf(call.op), call.batch};
  for (int step = 1; step < group.size(); ++step) {
    Link &link = links[after(step)];
    link.received =
        network.receive(group.members[after(step)], tag, link.in, stride);
  }
  for (Link &link : links)
    std::memcpy(link.out, &current, sizeof(current));
}

void NetworkChannel::send(size_t member, size_t box, size_t bytes) {
  links[member].sent = network.send(group.members[member], tag, links[box].out,
                                    kHeaderBytes + bytes);
}

void NetworkChannel::sendToAll(size_t bytes) {
  for (int step = 1; step < group.size(); ++step)
    send(after(-step), group.index, bytes);
}

std::byte *NetworkChannel::receive(size_t member) {
  if (member == after(0))
    return outbox(member);
  const Op &op = *currentOp;
  await(links[member].received, op, member);
  Header other;
  std::memcpy(&other, links[member].in, sizeof(other));
  checkInStep(setup, op, current.batch, group.members[member], other.op,
              other.batch);
  return inbox(member);
}

void NetworkChannel::close() {
  for (size_t member = 0; member < links.size(); ++member)
    await(links[member].sent, *currentOp, member);
}

void NetworkChannel::awaitAll(mpi::Network::Request &request, const Op &op) {
  await(request, op, std::nullopt);
}

void NetworkChannel::await(mpi::Network::Request &request, const Op &op,
                           std::optional<size_t> member) {
  auto describePeers = [&] {
    return member ? concat("rank ", group.members[*member])
                  : group.describeOthers();
  };
  try {
    if (network.await(request, {}, setup.timeout()))
      return;
  } catch (const Error &error) {
    fail(op.describe(), " cannot finish with ", describePeers(), ": ",
         error.what());
  }
  fail(op.describe(), " timed out after ", setup.timeout().count(),
       " ms in MPI, waiting for ", describePeers());
}

} // namespace commfuse::runtime::cpu
