//===- CommFuseAttrs.cpp - Groups and tiles -------------------------------===//

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/BitVector.h"

using namespace mlir;
using namespace mlir::commfuse;

Attribute GroupsAttr::parse(AsmParser &parser, Type) {
  SMLoc start = parser.getCurrentLocation();
  SmallVector<int64_t> ranks;
  std::optional<int64_t> size;
  auto parseGroup = [&]() -> ParseResult {
    size_t before = ranks.size();
    if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
          return parser.parseInteger(ranks.emplace_back());
        }))
      return failure();
    int64_t members = ranks.size() - before;
    // groups_c1
    if (size && members != *size)
      return parser.emitError(start) << "groups must have one size, but there "
                                     << "are " << *size << " and " << members;
    size = members;
    return success();
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseGroup))
    return {};
  return parser.getChecked<GroupsAttr>(start, parser.getContext(),
                                       ArrayRef(ranks), size.value_or(0));
}

void GroupsAttr::print(AsmPrinter &printer) const {
  printer << '[';
  llvm::interleaveComma(llvm::seq(getNumGroups()), printer, [&](int64_t index) {
    printer << '[' << getGroup(index) << ']';
  });
  printer << ']';
}

LogicalResult GroupsAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 ArrayRef<int64_t> ranks, int64_t size) {
  int64_t count = ranks.size();
  // groups_c1
  if (size < 1 || count == 0 || count % size != 0)
    return emitError() << "groups must have one size, above 0";
  // groups_c2
  if (count > abi::kMaxRanks)
    return emitError() << "a program has at most " << abi::kMaxRanks
                       << " ranks, not " << count;
  llvm::BitVector seen(count);
  for (int64_t rank : ranks) {
    if (rank < 0 || rank >= count)
      return emitError() << "groups of " << count << " ranks must hold 0 to "
                         << count - 1 << ", not " << rank;
    if (seen.test(rank))
      return emitError() << "rank " << rank << " is in the groups twice";
    seen.set(rank);
  }
  return success();
}
