//===- SharedLibrary.h - Libraries that are loaded when used ----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_SHAREDLIBRARY_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_SHAREDLIBRARY_H

#include <initializer_list>
#include <string>

namespace commfuse::runtime::cuda {

/// Stays loaded for the life of the process.
class SharedLibrary {
public:
  /// Takes the first of `files` that the process has loaded, or else that the
  /// loader or the CUDA toolkit has, and throws if there is none. `title` names
  /// the library in errors.
  SharedLibrary(std::string title, std::initializer_list<const char *> files);

  template <typename Function>
  void bind(Function *&entry, const char *symbol) const {
    entry = reinterpret_cast<Function *>(find(symbol, /*required=*/true));
  }

  template <typename Function>
  void bindIfPresent(Function *&entry, const char *symbol) const {
    entry = reinterpret_cast<Function *>(find(symbol, /*required=*/false));
  }

private:
  void *find(const char *symbol, bool required) const;

  std::string title;
  void *handle = nullptr;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_SHAREDLIBRARY_H
