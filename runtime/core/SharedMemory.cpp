//===- SharedMemory.cpp - Memory that a host's ranks map ------------------===//

#include "core/SharedMemory.h"

#include "core/Sizes.h"

#include <filesystem>
#include <random>

namespace commfuse::runtime {
namespace {

/// Where the other ranks find the first one's file.
struct Offer {
  pid_t process;
  int fd;
  uint64_t token;

  std::string name() const { return concat("commfuse-", token); }
};

FileDescriptor accept(const Offer &offer, int owner) {
  std::string path = concat("/proc/", offer.process, "/fd/", offer.fd);
  // If the owner has died, the path may by now be another process's.
  std::error_code ignored;
  if (!std::filesystem::read_symlink(path, ignored)
           .string()
           .starts_with("/memfd:" + offer.name()))
    fail("cannot reach the memory of rank ", owner, " through ", path);
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file)
    failWithErrno("cannot open the memory of rank ", owner);
  return file;
}

} // namespace

Mapping mapSharedMemory(Bootstrap &bootstrap, const Hosts &hosts,
                        size_t bytes) {
  int owner = hosts.neighbours().front();
  FileDescriptor file;
  Offer offer{};
  if (bootstrap.rank == owner) {
    checkFitsInMemory(bytes, "the buffers between ranks");
    std::random_device random;
    offer.process = getpid();
    offer.token = std::uniform_int_distribution<uint64_t>()(random);
    file = FileDescriptor(memfd_create(offer.name().c_str(), MFD_CLOEXEC));
    if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
        ftruncate(file.get(), bytes) != 0)
      failWithErrno("cannot create shared memory");
    offer.fd = file.get();
  }
  offer = bootstrap.allGather(offer)[owner];
  if (bootstrap.rank != owner)
    file = accept(offer, owner);
  Mapping memory(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
  madvise(memory.data(), bytes, MADV_HUGEPAGE);
  // The owner keeps the file open until all have opened it.
  bootstrap.barrier();
  return memory;
}

} // namespace commfuse::runtime
