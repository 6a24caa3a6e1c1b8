//===- TorchStore.h - A client of torchrun's store --------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_TORCHSTORE_H
#define COMMFUSE_TOOLS_RUN_TORCHSTORE_H

#include "Support.h"

#include <chrono>
#include <optional>

namespace commfuse::run {

/// Speaks to PyTorch's TCPStore, as TCPStoreBackend.hpp defines it from 2.2 on.
class TorchStore {
public:
  TorchStore(const std::string &host, const std::string &port,
             std::chrono::seconds patience);

  /// The store takes values below 8 MiB.
  void set(std::string_view key, std::string_view value);
  /// Waits for the key. Empty if it does not come, and nothing may follow then.
  std::optional<std::string> get(std::string_view key);
  /// Returns the new value.
  int64_t increment(std::string_view key);
  void erase(std::string_view key);

private:
  void send(std::string_view message) const;
  /// Returns false if the time runs out.
  bool tryReceive(void *to, size_t bytes) const;
  void receive(void *to, size_t bytes) const;
  int64_t receiveNumber() const;

  FileDescriptor connection;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_TORCHSTORE_H
