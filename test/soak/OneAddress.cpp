//===- OneAddress.cpp - Shows shared memory to TSan -----------------------===//
//
// Each rank maps the shared file for itself, and TSan tells memory apart by its
// address. So that it sees races there, a process's ranks get one mapping.
//
//===----------------------------------------------------------------------===//

#include <map>
#include <mutex>
#include <sys/mman.h>
#include <sys/stat.h>

namespace {
std::mutex mutex;
std::map<ino_t, void *> files;
} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;

void *__wrap_mmap(void *hint, size_t bytes, int protection, int flags, int fd,
                  off_t offset) {
  struct stat status;
  if (!(flags & MAP_SHARED) || fstat(fd, &status) != 0)
    return __real_mmap(hint, bytes, protection, flags, fd, offset);
  std::scoped_lock lock(mutex);
  void *&start = files[status.st_ino];
  if (!start)
    start = __real_mmap(hint, bytes, protection, flags, fd, offset);
  return start;
}

/// Those mappings last as long as the process.
int __wrap_munmap(void *start, size_t bytes) {
  std::scoped_lock lock(mutex);
  for (auto [file, shared] : files)
    if (shared == start)
      return 0;
  return __real_munmap(start, bytes);
}

} // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
