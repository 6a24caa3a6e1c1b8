//===- Input.cpp - Users' files, within their limits ----------------------===//

#include "commfuse/Support/Input.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"

using namespace llvm;
namespace fs = sys::fs;

Error mlir::commfuse::checkSize(size_t bytes, size_t mostBytes) {
  if (bytes <= mostBytes)
    return Error::success();
  return createStringError("it is larger than the limit of %zu MiB",
                           mostBytes >> 20);
}

Error mlir::commfuse::checkNesting(StringRef text) {
  constexpr int kDeepest = 256;
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at).starts_with("//"))
      at = std::min(text.find_first_of("\r\n", at), text.size());
    else if (text[at] == '"')
      for (++at; at < text.size() && text[at] != '"'; ++at)
        at += text[at] == '\\';
    else if (StringRef("([{<").contains(text[at]) && ++depth > kDeepest)
      return createStringError("its brackets nest more than %d deep", kDeepest);
    else if (StringRef(")]}>").contains(text[at]) && depth > 0 &&
             text[at - 1] != '-')
      --depth;
  }
  return Error::success();
}

Expected<std::string> mlir::commfuse::readInput(StringRef path,
                                                size_t mostBytes) {
  Expected<fs::file_t> file =
      path == "-" ? fs::getStdinHandle() : fs::openNativeFileForRead(path);
  if (!file)
    return file.takeError();
  scope_exit close([&] {
    if (path != "-")
      fs::closeFile(*file);
  });
  fs::file_status status;
  if (std::error_code error = fs::status(*file, status))
    return errorCodeToError(error);

  std::string bytes;
  std::vector<char> chunk(64 << 10);
  while (true) {
    if (Error error = checkSize(
            std::max<size_t>(status.getSize(), bytes.size()), mostBytes))
      return error;
    Expected<size_t> count = fs::readNativeFile(*file, chunk);
    if (!count)
      return count.takeError();
    if (*count == 0)
      return bytes;
    bytes.append(chunk.data(), *count);
  }
}

Error mlir::commfuse::checkSparesInputs(StringRef output,
                                        ArrayRef<std::string> inputs) {
  if (output == "-" || !fs::is_regular_file(output))
    return Error::success();
  for (const std::string &input : inputs)
    if (fs::equivalent(input == "-" ? "/dev/stdin" : input, output))
      return createStringError("the output would overwrite the input, " +
                               output);
  return Error::success();
}
