//===- SharedMemory.cpp - Memory that all ranks map -----------------------===//

#include "cpu/SharedMemory.h"

#include "core/Sizes.h"

#include <filesystem>
#include <random>

namespace commfuse::runtime::cpu {
namespace {

/// Where the other ranks find rank 0's file.
struct Offer {
  pid_t process;
  int fd;
  uint64_t token;

  std::string name() const { return concat("commfuse-", token); }
};

FileDescriptor accept(const Offer &offer) {
  std::string path = concat("/proc/", offer.process, "/fd/", offer.fd);
  // On another machine, or in another container, the path means something else.
  std::error_code ignored;
  if (!std::filesystem::read_symlink(path, ignored)
           .string()
           .starts_with("/memfd:" + offer.name()))
    fail("cannot reach the memory of rank 0: cpu ranks must be processes of "
         "one user on one machine");
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file)
    failWithErrno("cannot open the memory of rank 0");
  return file;
}

} // namespace

Mapping mapSharedMemory(Bootstrap &bootstrap, size_t bytes) {
  FileDescriptor file;
  Offer offer{};
  if (bootstrap.rank == 0) {
    checkFitsInMemory(bytes, "the buffers between ranks");
    std::random_device random;
    offer.process = getpid();
    offer.token = std::uniform_int_distribution<uint64_t>()(random);
    file = FileDescriptor(memfd_create(offer.name().c_str(), MFD_CLOEXEC));
    if (!file || ftruncate(file.get(), bytes) != 0)
      failWithErrno("cannot create shared memory");
    offer.fd = file.get();
  }
  offer = bootstrap.allGather(offer).front();
  if (bootstrap.rank != 0)
    file = accept(offer);
  Mapping memory(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
  madvise(memory.data(), bytes, MADV_HUGEPAGE);
  // Rank 0 keeps the file open until all have opened it.
  bootstrap.barrier();
  return memory;
}

} // namespace commfuse::runtime::cpu
