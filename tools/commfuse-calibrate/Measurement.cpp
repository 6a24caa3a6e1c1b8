//===- Measurement.cpp - A time that the model should match ---------------===//

#include "Measurement.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::formatv;

double Measurement::predictUs(const TargetProfile &profile) const {
  double us = 0;
  if (collective) {
    us = std::numeric_limits<double>::infinity();
    for (Method method : methods)
      us = std::min(us, collectiveUs(profile, *collective, method));
  }
  if (gemm)
    us += libraryGemmUs(profile, *gemm);
  if (copiedBytes != 0)
    us += streamingUs(profile, 2 * copiedBytes);
  return us;
}

std::string Measurement::describe() const {
  if (!collective)
    return gemm ? "gemm" : "copy";
  std::string text = gemm ? "gemm + " : "";
  text += stringifyCollectiveKind(collective->kind);
  if (methods.size() == 1)
    text += formatv(" ({0})", getMethodName(methods.front()));
  text += formatv(", {0} ranks", collective->members);
  if (collective->nodes > 1)
    text += formatv(" on {0} nodes", collective->nodes);
  return text;
}

std::optional<CollectiveKind>
mlir::commfuse::findCollectiveName(StringRef text) {
  auto lettersOf = [](StringRef words) {
    std::string letters = words.lower();
    llvm::erase_if(letters, std::not_fn(llvm::isAlpha));
    return letters;
  };
  std::string letters = lettersOf(text);
  std::optional<CollectiveKind> found;
  size_t latest = 0;
  for (CollectiveKind kind :
       {CollectiveKind::AllGather, CollectiveKind::ReduceScatter,
        CollectiveKind::AllReduce, CollectiveKind::AllToAll}) {
    size_t place = letters.rfind(lettersOf(stringifyCollectiveKind(kind)));
    if (place != std::string::npos && place >= latest) {
      found = kind;
      latest = place;
    }
  }
  return found;
}

int64_t NumberParser::parseCount(StringRef field, StringRef text,
                                 int64_t least) {
  int64_t count = 0;
  // A data frame writes 8 as 8.0.
  auto [whole, fraction] = text.split('.');
  if (!whole.getAsInteger(10, count) && count >= least &&
      (fraction.empty() || fraction == "0"))
    return count;
  complain(field, formatv("a whole number from {0} to 2^63 - 1", least).str(),
           text);
  return 1;
}

double NumberParser::parseTime(StringRef field, StringRef text) {
  double time = 0;
  if (llvm::to_float(text, time) && time >= 1e-9 && time <= 1e15)
    return time;
  complain(field, "a positive number such as 1234.5", text);
  return 1;
}

void NumberParser::complain(StringRef field, StringRef wanted, StringRef text) {
  if (!complaint.empty())
    return;
  if (text.empty())
    complaint = formatv("field '{0}' is missing", field);
  else
    complaint =
        formatv("field '{0}' must be {1}, not '{2}'", field, wanted, text);
}

llvm::Error NumberParser::takeError() const {
  return complaint.empty() ? llvm::Error::success()
                           : llvm::createStringError(complaint);
}

llvm::Error mlir::commfuse::readMeasurements(StringRef path, StringRef bytes,
                                             const Hints &hints,
                                             Measurements &into) {
  std::string text;
  // PowerShell's ">" writes UTF-16.
  if (ArrayRef<char> raw(bytes.data(), bytes.size());
      !llvm::hasUTF16ByteOrderMark(raw) ||
      !llvm::convertUTF16ToUTF8String(raw, text)) {
    bytes.consume_front("\xEF\xBB\xBF");
    text = bytes;
  }
  if (!StringRef(text).contains('\n'))
    llvm::replace(text, '\r', '\n');
  // Text that was copied from a web page has no-break spaces.
  text = llvm::join(llvm::split(text, "\xC2\xA0"), " ");
  if (StringRef start = StringRef(text).ltrim();
      start.consume_front("{") && start.ltrim().starts_with("\""))
    return readNcclJson(path, text, hints, into);
  bool isTable = isCsv(text) || path.ends_with_insensitive(".csv");
  return (isTable ? readCsv : readNcclLog)(path, text, hints, into);
}
