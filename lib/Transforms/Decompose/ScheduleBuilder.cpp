//===- ScheduleBuilder.cpp - A vocabulary for decompositions --------------===//

#include "ScheduleBuilder.h"

#include "commfuse/Support/Branches.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::commfuse;

Value Size::materialize(Operand operand) const {
  return operand.value ? operand.value : builder->constant(operand.constant);
}

template <typename OpTy>
Size Size::apply(Operand other) const {
  return {*builder, builder->createOrFold<OpTy>(value, materialize(other))};
}

Size Size::operator+(Operand other) const {
  return apply<arith::AddIOp>(other);
}
Size Size::operator-(Operand other) const {
  return apply<arith::SubIOp>(other);
}
Size Size::operator*(Operand other) const {
  return apply<arith::MulIOp>(other);
}
Size Size::operator/(Operand other) const {
  return apply<arith::DivUIOp>(other);
}
Size Size::operator%(Operand other) const {
  return apply<arith::RemUIOp>(other);
}

Value Size::equals(Operand other) const {
  return arith::CmpIOp::create(*builder, arith::CmpIPredicate::eq, value,
                               materialize(other));
}

Value Size::differs(Operand other) const {
  return arith::CmpIOp::create(*builder, arith::CmpIPredicate::ne, value,
                               materialize(other));
}

ScheduleBuilder::ScheduleBuilder(Location loc, StringRef label,
                                 GroupsAttr groups, int64_t maxBatch,
                                 bool forGpu, ValueRange operands)
    : ImplicitLocOpBuilder(loc, loc.getContext()),
      members(groups ? groups.getSize() : 1), maxBatch(maxBatch),
      forGpu(forGpu) {
  auto types = llvm::map_to_vector(operands.getTypes(), [](Type type) -> Type {
    auto shaped = dyn_cast<ShapedType>(type);
    return isa<TensorType, MemRefType>(type)
               ? MemRefType::get(shaped.getShape(), shaped.getElementType())
               : type;
  });
  schedule =
      sched::ScheduleOp::create(*this, label, getFunctionType(types, {}), label,
                                groups, /*trial_results=*/nullptr,
                                /*arg_attrs=*/nullptr, /*res_attrs=*/nullptr);
  schedule->addEntryBlock();
  if (maxBatch > 1)
    schedule.get()->setAttr(kMaxBatchAttr, getI64IntegerAttr(maxBatch));
  for (auto [index, operand] : llvm::enumerate(operands))
    if (varies(operand))
      schedule->setArgAttr(index, kMaxSizeAttr,
                           getI64IntegerAttr(*findBound(operand)));
}

void ScheduleBuilder::alternative(StringRef name, function_ref<void()> body,
                                  int64_t limit, StringRef variant) {
  for (auto other : schedule->getOps<sched::AlternativeOp>()) {
    if (role == Role::Planned || other.getName() != name ||
        other.getVariant().value_or("") != variant ||
        other.getLimit() < (limit > 0 ? std::min(limit, maxBatch) : maxBatch))
      continue;
    other.setRival(other.getRival() || role == Role::Rival);
    return;
  }
  setInsertionPointToEnd(&schedule->front());
  current = sched::AlternativeOp::create(
      *this, name,
      limit > 0 && limit < maxBatch ? getI64IntegerAttr(limit) : nullptr,
      tunes && !variant.empty() ? getStringAttr(variant) : nullptr,
      role != Role::Planned, role == Role::Rival);
  createBlock(&current.getRegion());
  shared.clear();
  lastShared = nullptr;
  body();
}

void ScheduleBuilder::forTuning(Role other, function_ref<void()> body) {
  llvm::SaveAndRestore outer(role, other);
  if (tunes)
    body();
}

void ScheduleBuilder::markRivals() {
  for (auto each : schedule->getOps<sched::AlternativeOp>())
    each.setRival(tunes);
}

Value ScheduleBuilder::findOrCreate(Attribute key,
                                    function_ref<Value()> create) {
  Value &value = shared[key];
  if (value)
    return value;
  InsertionGuard guard(*this);
  if (lastShared)
    setInsertionPointAfter(lastShared);
  else
    setInsertionPointToStart(current.getBody());
  value = create();
  lastShared = value.getDefiningOp();
  return value;
}

Value ScheduleBuilder::buffer(size_t index) {
  while (schedule->getNumArguments() <= index)
    (void)schedule->insertArgument(schedule->getNumArguments(),
                                   MemRefType::get({0}, getI8Type()), {},
                                   getLoc());
  return findOrCreate(getI32IntegerAttr(index), [&] {
    return sched::AddressOp::create(*this, schedule->getArgument(index));
  });
}

Value ScheduleBuilder::offset(Value base, Size bytes) {
  return isZeroInteger(Value(bytes))
             ? base
             : sched::OffsetOp::create(*this, base, bytes);
}

Size ScheduleBuilder::constant(int64_t value) {
  return {*this, findOrCreate(getIndexAttr(value), [&] {
            return arith::ConstantIndexOp::create(*this, value);
          })};
}

Size ScheduleBuilder::extent(int64_t largest) {
  if (maxBatch == 1)
    return constant(largest);
  return {*this, findOrCreate(getI64IntegerAttr(largest), [&] {
            return ExtentOp::create(*this, largest);
          })};
}

Size ScheduleBuilder::member() {
  return {*this, findOrCreate(getUnitAttr(),
                              [&] { return sched::MemberOp::create(*this); })};
}

Size ScheduleBuilder::lookUp(ArrayRef<int64_t> table, int64_t firstMember) {
  if (llvm::all_equal(table))
    return constant(table.front());
  int64_t half = table.size() / 2;
  Value place = member(), middle = constant(firstMember + half);
  Value isLow =
      arith::CmpIOp::create(*this, arith::CmpIPredicate::ult, place, middle);
  Value low = lookUp(table.take_front(half), firstMember),
        high = lookUp(table.drop_front(half), firstMember + half);
  return {*this, arith::SelectOp::create(*this, isLow, low, high)};
}

void ScheduleBuilder::on(sched::Queue other, function_ref<void()> body) {
  llvm::SaveAndRestore outer(queue, other);
  body();
}

void ScheduleBuilder::order(sched::Queue first,
                            ArrayRef<sched::Queue> waiters) {
  Value token;
  on(first, [&] { token = step<sched::RecordOp>(); });
  for (sched::Queue waiter : waiters)
    on(waiter, [&] { step<sched::AwaitOp>(token); });
}

void ScheduleBuilder::copyRows(Value from, Size fromPitch, Value to,
                               Size toPitch, Size rowBytes, Size rows) {
  step<sched::CopyOp>(from, to, rowBytes,
                      SmallVector<Value>{rows, fromPitch, toPitch});
}

sched::CollectiveOp
ScheduleBuilder::collective(CollectiveKind kind, Value input, Value result,
                            Size elements, RankedTensorType largest,
                            std::optional<Reduction> reduction) {
  return step<sched::CollectiveOp>(
      SmallVector{input, result}, Value(elements), ValueRange(), kind,
      largest.getElementType(), ArrayRef<int64_t>{largest.getNumElements()},
      reduction ? getAttr<ReductionAttr>(*reduction) : nullptr,
      /*shots=*/nullptr, /*sources=*/nullptr, /*root=*/nullptr);
}

Value ScheduleBuilder::hostChannel(sched::Transport transport,
                                   CollectiveKind kind, int64_t chunkBytes,
                                   int64_t chunks) {
  return sched::ChannelOp::create(
      *this, transport, "host",
      transport == sched::Transport::Shared ? chunks * chunkBytes : chunkBytes,
      getAttr<CollectiveKindAttr>(kind), getI64IntegerAttr(chunkBytes));
}

void ScheduleBuilder::forEach(int64_t from, int64_t to,
                              function_ref<void(Size)> body) {
  if (from >= to)
    return;
  if (to - from == 1)
    return body(constant(from));
  Value first = constant(from), end = constant(to), one = constant(1);
  auto loop = scf::ForOp::create(*this, first, end, one);
  InsertionGuard guard(*this);
  setInsertionPointToStart(loop.getBody());
  body({*this, loop.getInductionVar()});
}

void ScheduleBuilder::when(Value condition, function_ref<void()> body,
                           function_ref<void()> otherwise) {
  createBranch(*this, condition, body, otherwise);
}
