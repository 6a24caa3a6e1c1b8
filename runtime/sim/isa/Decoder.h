//===- Decoder.h - Turns one statement into an action -----------*- C++ -*-===//
//
// A decoding function takes the modifiers and operands that it understands.
// Any that are left over make the instruction an error, so nothing is ever
// ignored by accident.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_ISA_DECODER_H
#define COMMFUSE_RUNTIME_SIM_ISA_DECODER_H

#include "sim/isa/Symbols.h"
#include "sim/machine/Warp.h"

namespace commfuse::runtime::sim {

struct Address {
  Reg base = 0;
  uint64_t offset = 0;
  /// As wide as the base register.
  uint64_t mask = ~uint64_t{0};
  Space space = Space::Generic;

  /// The generic address.
  uint64_t in(Warp &warp, unsigned lane) const {
    return toGeneric((warp[base][lane] + offset) & mask, space);
  }

  static uint64_t toGeneric(uint64_t address, Space space) {
    if (space != Space::Shared && space != Space::Local)
      return address;
    return address % kWindowBytes +
           (space == Space::Shared ? kSharedWindow : kLocalWindow);
  }
};

class Decoder {
public:
  using Names = std::initializer_list<std::string_view>;

  Decoder(const Statement &statement, Symbols &symbols);

  /// Throws unless all modifiers and operands have been taken.
  Instruction finish(Action action);
  [[noreturn]] void unsupported() const;
  void require(bool condition) const {
    if (!condition)
      unsupported();
  }

  std::string_view base() const { return opcode; }
  bool take(std::string_view modifier);
  /// The position in `choices` of the modifier found.
  std::optional<unsigned> takeAny(Names choices);
  unsigned takeOne(Names choices);
  /// The rest of the first modifier that starts so.
  std::optional<std::string_view> takePrefixed(std::string_view prefix);
  std::optional<Type> takeAnyType();
  Type takeType();
  /// Generic if there is none.
  Space takeSpace();

  bool hasOperand(size_t ahead = 0) const {
    return nextOperand + ahead < statement.operands.size();
  }
  const Operand &peek(size_t ahead = 0) const;
  const Operand &next();

  Reg source(const Operand &operand, Type type);
  Reg source(Type type) { return source(next(), type); }
  Reg result(const Operand &operand);
  Reg result() { return result(next()); }
  /// `a` or `a|b`; the second is a sink if it is absent.
  std::pair<Reg, Reg> resultPair();
  /// A list in braces, or a single operand.
  std::vector<Reg> sources(Type type, size_t count);
  std::vector<Reg> results(size_t count);
  Predicate predicate(const Operand &operand);
  Address address(const Operand &operand, Space space);
  Address address(Space space) { return address(next(), space); }
  uint64_t literal();

  /// The action waits for the lanes in the mask that `members` holds.
  void gatherMembers(Reg members) { instruction.members = members; }
  void gatherWarp() { gatherMembers(symbols.constant(kAllLanes)); }
  /// Takes .sync.aligned, and gathers the warp.
  void takeAligned() {
    require(take("sync") && take("aligned"));
    gatherWarp();
  }

  /// `d = fn(a, b, ...)` in each lane, with an operand for each of `types`.
  /// `fn` gets raw registers: it must ignore the bits above its types.
  template <typename Fn, typename... Types>
  Action compute(Fn fn, Types... types) {
    Reg target = result();
    std::array<Reg, sizeof...(Types)> inputs = {source(types)...};
    return std::apply(
        [&](auto... input) -> Action {
          return [=](Warp &warp, LaneMask lanes) {
            mapLanes(fn, lanes, warp[target], warp[input]...);
          };
        },
        inputs);
  }

  /// The same with `Count` operands of one type.
  template <size_t Count, typename Fn>
  Action computeUniform(Fn fn, Type type) {
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return compute(fn, ((void)Index, type)...);
    }(std::make_index_sequence<Count>());
  }

  Symbols &symbols;
  Instruction instruction;

private:
  template <typename Fn, typename... Inputs>
  static void mapLanes(Fn fn, LaneMask lanes, Lanes &target,
                       const Inputs &...inputs) {
    if (lanes != kAllLanes)
      return forEachLane(
          lanes, [&](unsigned lane) { target[lane] = fn(inputs[lane]...); });
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      target[lane] = fn(inputs[lane]...);
  }

  std::span<const Operand> list(size_t count);

  const Statement &statement;
  std::string_view opcode;
  std::vector<std::string_view> modifiers;
  size_t nextOperand = 0;
};

Action decodeFloatArithmetic(Decoder &decoder, Type type);
Action decodeBulkCopy(Decoder &decoder);
Action decodeClusterBarrier(Decoder &decoder);

using DecodeTable = std::map<std::string_view, Action (*)(Decoder &)>;

void addArithmetic(DecodeTable &table);
void addBitOperations(DecodeTable &table);
void addComparisons(DecodeTable &table);
void addConversions(DecodeTable &table);
void addMoves(DecodeTable &table);
void addLoadsAndStores(DecodeTable &table);
void addAtomics(DecodeTable &table);
void addSynchronization(DecodeTable &table);
void addWarpExchanges(DecodeTable &table);
void addAsyncCopies(DecodeTable &table);
void addWarpMatrices(DecodeTable &table);
void addWarpgroupInstructions(DecodeTable &table);
void addMBarrierInstructions(DecodeTable &table);
void addMultimem(DecodeTable &table);
void addClusterInstructions(DecodeTable &table);

/// Decodes anything but a branch, a call or a return.
Action decodeAction(Decoder &decoder);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_ISA_DECODER_H
