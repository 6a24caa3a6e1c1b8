//===- Posix.h - Owners of descriptors and mappings -------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_POSIX_H
#define COMMFUSE_RUNTIME_CORE_POSIX_H

#include "core/Error.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <span>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utility>

namespace commfuse::runtime {

template <typename... Parts>
[[noreturn]] void failWithErrno(const Parts &...parts) {
  const char *reason = std::strerror(errno);
  fail(parts..., ": ", reason);
}

class FileDescriptor {
public:
  explicit FileDescriptor(int fd = -1) : fd(fd) {}
  FileDescriptor(FileDescriptor &&other) : fd(std::exchange(other.fd, -1)) {}
  FileDescriptor &operator=(FileDescriptor other) {
    std::swap(fd, other.fd);
    return *this;
  }
  ~FileDescriptor() {
    if (fd >= 0)
      close(fd);
  }

  int get() const { return fd; }
  explicit operator bool() const { return fd >= 0; }

  /// Returns false, with errno set, on failure.
  [[nodiscard]] bool writeAll(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      ssize_t written = write(fd, bytes.data(), bytes.size());
      if (written >= 0)
        bytes = bytes.subspan(written);
      else if (errno != EINTR)
        return false;
    }
    return true;
  }

private:
  int fd;
};

class Mapping {
public:
  Mapping() = default;
  Mapping(size_t size, int protection, int flags, int fd) {
    if (size == 0)
      return;
    void *start = mmap(nullptr, size, protection, flags, fd, 0);
    if (start == MAP_FAILED)
      failWithErrno("cannot map ", size, " bytes");
    memory = {static_cast<std::byte *>(start), size};
  }
  Mapping(Mapping &&other) : memory(std::exchange(other.memory, {})) {}
  Mapping &operator=(Mapping other) {
    std::swap(memory, other.memory);
    return *this;
  }
  ~Mapping() {
    if (!memory.empty())
      munmap(memory.data(), memory.size());
  }

  /// Zeroed memory that forked children share.
  static Mapping shareWithChildren(size_t size) {
    return {size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1};
  }

  static Mapping readFile(const std::string &path) {
    // Without O_NONBLOCK, opening a named pipe would hang.
    FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status;
    if (!file || fstat(file.get(), &status) != 0)
      failWithErrno("cannot read ", path);
    if (!S_ISREG(status.st_mode))
      fail("cannot read ", path, ": not a regular file");
    return {static_cast<size_t>(status.st_size), PROT_READ, MAP_PRIVATE,
            file.get()};
  }

  std::byte *data() const { return memory.data(); }
  std::span<std::byte> bytes() const { return memory; }

private:
  std::span<std::byte> memory;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_POSIX_H
