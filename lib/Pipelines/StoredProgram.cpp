//===- StoredProgram.cpp - What a program.so holds ------------------------===//

#include "commfuse/Pipelines/StoredProgram.h"
#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"
#include "commfuse/Support/Input.h"

#include "llvm/Object/ELFObjectFile.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::createStringError;
using llvm::Expected;
namespace json = llvm::json;

using ElfFile = llvm::object::ELF64LEObjectFile;

static Expected<StringRef> readText(const ElfFile &file,
                                    llvm::object::ELFSymbolRef symbol) {
  Expected<llvm::object::section_iterator> section = symbol.getSection();
  if (!section)
    return section.takeError();
  Expected<uint64_t> address = symbol.getAddress();
  if (!address)
    return address.takeError();
  if (*section == file.section_end())
    return StringRef();
  Expected<StringRef> contents = (*section)->getContents();
  if (!contents)
    return contents;
  return contents->substr(*address - (*section)->getAddress(), symbol.getSize())
      .split('\0')
      .first;
}

static Expected<StringRef> findText(const ElfFile &file, StringRef wanted) {
  for (llvm::object::ELFSymbolRef symbol : file.getDynamicSymbolIterators()) {
    Expected<StringRef> name = symbol.getName();
    if (!name)
      return name;
    if (*name == wanted)
      return readText(file, symbol);
  }
  return createStringError("it is not a commfuse program");
}

/// For each all-reduce, the algorithm that it must not fall back from, or
/// nothing.
static SmallVector<StringRef>
listRequiredAlgorithms(const json::Object &manifest) {
  SmallVector<StringRef> algorithms;
  auto forEach = [](const json::Object &parent, StringRef key,
                    function_ref<void(const json::Object &)> body) {
    if (const json::Array *list = parent.getArray(key))
      for (const json::Value &entry : *list)
        if (const json::Object *object = entry.getAsObject())
          body(*object);
  };
  forEach(manifest, "ops", [&](const json::Object &op) {
    if (op.getString("kind") == "all_reduce")
      algorithms.push_back(op.getBoolean("required") == true
                               ? op.getString("algorithm").value_or("")
                               : "");
  });
  return algorithms;
}

Expected<StoredProgram> StoredProgram::read(StringRef bytes) {
  Expected<ElfFile> file = ElfFile::create(llvm::MemoryBufferRef(bytes, ""));
  if (!file)
    return file.takeError();
  Expected<StringRef> text = findText(*file, abi::kManifestSymbol);
  if (!text)
    return text.takeError();
  if (llvm::Error error = checkNesting(*text))
    return error;
  Expected<json::Value> parsed = json::parse(*text);
  if (!parsed)
    return createStringError("its manifest is damaged: " +
                             toString(parsed.takeError()));
  const json::Object *manifest = parsed->getAsObject();
  int64_t version =
      manifest ? manifest->getInteger("abi_version").value_or(0) : 0;
  if (version < 1)
    return createStringError("its manifest has no ABI version");
  if (version >= abi::kVersion)
    return createStringError("it is a compiled program of ABI version " +
                             Twine(version) + ", and only one below " +
                             Twine(abi::kVersion) + " needs an upgrade");
  Expected<StringRef> source = findText(*file, abi::kSourceSymbol);
  if (!source)
    return source.takeError();

  SmallVector<StringRef> required = listRequiredAlgorithms(*manifest);
  auto allAre = [&](ArrayRef<StringRef> kinds) {
    return !required.empty() && llvm::all_of(required, [&](StringRef each) {
      return llvm::is_contained(kinds, each);
    });
  };
  return StoredProgram{
      *source,
      manifest->getString("device") == "cuda" ? Device::Cuda : Device::Cpu,
      manifest->getString("target").value_or("").str(),
      manifest->getString("cubin_arch")
          .value_or(manifest->getString("ptx_arch").value_or(""))
          .str(),
      allAre({"push", "one_shot", "two_shot"}),
      allAre({"multimem"})};
}

/// A built-in target whose kernels run where the program's did.
static StringRef findNearestTarget(const StoredProgram &program) {
  if (program.device == Device::Cpu)
    return "host";
  for (StringRef name : {"h100-sxm", "b200", "l40s-pcie"})
    if (StringRef(program.arch).rtrim('a') ==
        cantFail(TargetProfile::load(name)).arch)
      return name;
  return "a100-sxm";
}

void StoredProgram::complete(Choices &choices, Location loc) const {
  if (choices.allReduce == AllReduceMode::Auto && !choices.deterministic) {
    choices.deterministic = sumsInRankOrder;
    choices.allReduce =
        needsMultimem ? AllReduceMode::Multimem : AllReduceMode::Auto;
  }
  if (!choices.target.empty())
    return;
  if (TargetProfile::isBuiltIn(target)) {
    choices.target = target;
    return;
  }
  choices.target = findNearestTarget(*this);
  emitWarning(loc) << "the program was compiled for the profile '" << target
                   << "', which it does not hold; it is now for "
                   << choices.target
                   << ", unless you give that profile as the target";
}
