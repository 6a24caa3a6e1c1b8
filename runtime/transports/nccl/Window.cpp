//===- Window.cpp - Peer memory from NCCL's symmetric windows -------------===//

#include "transports/nccl/Window.h"

namespace commfuse::runtime::cuda {

Window::Window(const Gpu &gpu, Communicator &communicator, void *memory,
               size_t bytes)
    : gpu(gpu), communicator(communicator),
      window(communicator.runBounded<nccl::Window>(
          "register a window",
          [=](const nccl::Api &api, nccl::Comm comm, nccl::Window *out) {
            // Not kWindowSymmetric, as a switch has few multicast objects.
            return api.windowRegister(comm, memory, bytes, out, /*flags=*/0);
          })) {
  if (!window)
    fail("NCCL returned no window");
}

Window::~Window() {
  if (communicator.get() && gpu.mayFree())
    communicator.api.windowDeregister(communicator.get(), window);
}

std::vector<Address> Window::findMembers() const {
  const nccl::Api &api = communicator.api;
  const Membership &group = communicator.group;
  std::vector<Address> members(group.size());
  if (!api.getPeerDevicePointer) {
    auto header = gpu.download<nccl::WindowHeader>(toAddress(window));
    for (size_t member = 0; member < members.size(); ++member)
      members[member] = header.base + (member * header.stride << 32);
    return members;
  }
  for (int member = 0; member < group.size(); ++member) {
    void *pointer = nullptr;
    communicator.check(api.getPeerDevicePointer(window, 0, member, &pointer),
                       "find a peer's window");
    if (!pointer)
      fail("no peer access to rank ", group.members[member]);
    members[member] = toAddress(pointer);
  }
  return members;
}

Address Window::findMulticast(Address base) const {
  Address address = 0;
  if (communicator.api.getMulticastPointer)
    address = toAddress(communicator.runBounded<void *>(
        "find a window's multicast address",
        [window = window](const nccl::Api &api, nccl::Comm, void **out) {
          return api.getMulticastPointer(window, 0, out);
        }));
  else if (base)
    address =
        base +
        gpu.download<nccl::WindowHeader>(toAddress(window)).multicastOffset *
            nccl::kWindowAlignment;
  if (!address)
    fail("NCCL returned no multicast address");
  return address;
}

} // namespace commfuse::runtime::cuda
