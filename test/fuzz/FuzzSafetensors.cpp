//===- FuzzSafetensors.cpp - Reads a file of tensors ----------------------===//

#include "Safetensors.h"

using namespace commfuse::run;

static void read(std::span<const std::byte> file) {
  try {
    for (const auto &[key, tensor] : readSafetensors(file, "input"))
      if (tensor.bytes.size() != tensor.type.bytes() ||
          tensor.bytes.data() < file.data() || tensor.bytes.end() > file.end())
        std::abort();
  } catch (const Error &) {
  }
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte *data, size_t size) {
  std::vector<std::byte> file(data, data + size);
  read(file);
  // Most mutations would end at the header's length, so try the right one too.
  std::string_view text(reinterpret_cast<const char *>(data), size);
  if (size_t end = text.rfind('}'); end != text.npos && end >= 8) {
    uint64_t headerBytes = end + 1 - sizeof(headerBytes);
    std::memcpy(file.data(), &headerBytes, sizeof(headerBytes));
    read(file);
  }
  return 0;
}
