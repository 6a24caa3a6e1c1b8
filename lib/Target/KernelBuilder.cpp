//===- KernelBuilder.cpp - A vocabulary for kernel generators -------------===//

#include "KernelBuilder.h"

#include "commfuse/Support/Branches.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

static constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;

Value Int::materialize(Operand operand) const {
  if (operand.value)
    return operand.value;
  Type type = value.getType();
  APInt bits(type.getIntOrFloatBitWidth(), operand.constant, /*isSigned=*/true,
             /*implicitTrunc=*/true);
  return LLVM::ConstantOp::create(*builder, type, bits);
}

Int Int::compare(Predicate predicate, Operand other) const {
  return {*builder,
          LLVM::ICmpOp::create(*builder, predicate, value, materialize(other))};
}

Int Int::wide() const {
  if (value.getType().isInteger(64))
    return *this;
  return {*builder,
          LLVM::ZExtOp::create(*builder, builder->getI64Type(), value)};
}

Int Int::narrow() const {
  return {*builder,
          LLVM::TruncOp::create(*builder, builder->getI32Type(), value)};
}

Int Int::select(Int ifTrue, Operand ifFalse) const {
  return {*builder, LLVM::SelectOp::create(*builder, value, ifTrue.value,
                                           ifTrue.materialize(ifFalse))};
}

Ptr Ptr::operator+(Int bytes) const {
  return {*builder,
          LLVM::GEPOp::create(*builder, value.getType(), builder->getI8Type(),
                              value, ValueRange(Value(bytes.wide())))};
}

Ptr Ptr::operator+(int64_t bytes) const {
  return *this + Int(*builder, LLVM::ConstantOp::create(
                                   *builder, builder->getI64Type(), bytes));
}

KernelBuilder::KernelBuilder(gpu::GPUModuleOp module, Location loc,
                             StringAttr name, size_t parameterBytes,
                             int64_t threads, size_t tensorMaps,
                             int64_t cluster)
    : ImplicitLocOpBuilder(loc, module.getContext()), module(module),
      firstTensorMap(parameterBytes / sizeof(uint64_t)), team{0, threads, 0} {
  setInsertionPointToEnd(module.getBody());
  SmallVector<Type> parameters(firstTensorMap, getI64Type());
  parameters.append(tensorMaps, getType<LLVM::LLVMPointerType>());
  function = LLVM::LLVMFuncOp::create(
      *this, name,
      LLVM::LLVMFunctionType::get(getType<LLVM::LLVMVoidType>(), parameters));
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), getUnitAttr());
  function->setAttr(
      NVVM::NVVMDialect::getMaxntidAttrName(),
      getDenseI32ArrayAttr({static_cast<int32_t>(threads), 1, 1}));
  // Lets ptxas spend registers rather than spill for the sake of occupancy.
  function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                    getI32IntegerAttr(1));
  if (cluster > 1)
    function->setAttr(
        NVVM::NVVMDialect::getClusterDimAttrName(),
        getDenseI32ArrayAttr({static_cast<int32_t>(cluster), 1, 1}));
  constexpr int64_t kTensorMapBytes = 128, kTensorMapAlignment = 64;
  for (size_t index : llvm::seq(firstTensorMap, parameters.size()))
    function.setArgAttrs(
        index, {{LLVM::LLVMDialect::getByValAttrName(),
                 TypeAttr::get(
                     LLVM::LLVMArrayType::get(getI8Type(), kTensorMapBytes))},
                {LLVM::LLVMDialect::getAlignAttrName(),
                 getI64IntegerAttr(kTensorMapAlignment)},
                {NVVM::NVVMDialect::getGridConstantAttrName(), getUnitAttr()}});
  setInsertionPointToStart(function.addEntryBlock(*this));
  setInsertionPoint(LLVM::ReturnOp::create(*this, ValueRange()));
}

KernelBuilder::KernelBuilder(Operation *op, OpBuilder::Listener *listener)
    : ImplicitLocOpBuilder(op->getLoc(), op, listener),
      module(op->getParentOfType<gpu::GPUModuleOp>()),
      function(op->getParentOfType<LLVM::LLVMFuncOp>()), firstTensorMap(0),
      team{0, kWarpSize, 0} {}

Int KernelBuilder::parameter(size_t offset) {
  return wrap(function.getArgument(offset / sizeof(uint64_t)));
}

Value KernelBuilder::tensorMap(size_t index) {
  return function.getArgument(firstTensorMap + index);
}

Ptr KernelBuilder::toGlobal(Int address) {
  Type pointer = LLVM::LLVMPointerType::get(context, kGlobalSpace);
  return {*this, LLVM::IntToPtrOp::create(*this, pointer, Value(address))};
}

Ptr KernelBuilder::sharedMemory() {
  constexpr StringLiteral kName = "dynamic_shared";
  auto global = module.lookupSymbol<LLVM::GlobalOp>(kName);
  if (!global) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(module.getBody());
    global = LLVM::GlobalOp::create(
        *this, LLVM::LLVMArrayType::get(getI8Type(), 0), /*isConstant=*/false,
        LLVM::Linkage::External, kName, Attribute(), /*alignment=*/1024,
        kSharedSpace);
  }
  return {*this, LLVM::AddressOfOp::create(*this, global)};
}

Ptr KernelBuilder::globalWords(StringRef name, int64_t count) {
  auto global = module.lookupSymbol<LLVM::GlobalOp>(name);
  if (!global) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(module.getBody());
    global = LLVM::GlobalOp::create(
        *this, LLVM::LLVMArrayType::get(getI32Type(), count),
        /*isConstant=*/false, LLVM::Linkage::External, name,
        DenseElementsAttr::get(RankedTensorType::get(count, getI32Type()),
                               int32_t{0}),
        sizeof(uint32_t), kGlobalSpace);
  }
  return {*this, LLVM::AddressOfOp::create(*this, global)};
}

Int KernelBuilder::constant(Type type, int64_t value) {
  return wrap(LLVM::ConstantOp::create(*this, type, value));
}

void KernelBuilder::asTeam(Team inner, function_ref<void()> body) {
  llvm::SaveAndRestore outer(team, inner);
  body();
}

Int KernelBuilder::thread() {
  return wrap(NVVM::ThreadIdXOp::create(*this, getI32Type())) -
         team.firstThread;
}

Value KernelBuilder::shuffle(NVVM::ShflKind kind, Value value, int64_t lane) {
  Int allLanes = i32(-1), other = i32(lane), lastLane = i32(kWarpSize - 1);
  return NVVM::ShflOp::create(*this, value.getType(), allLanes, value, other,
                              lastLane, kind, UnitAttr());
}

Int KernelBuilder::block() {
  return wrap(NVVM::BlockIdXOp::create(*this, getI32Type()));
}

Int KernelBuilder::numBlocks() {
  return wrap(NVVM::GridDimXOp::create(*this, getI32Type()));
}

static unsigned getBytes(Type type) {
  auto vector = dyn_cast<VectorType>(type);
  return getWidestAccess(vector ? mlir::commfuse::getSizeInBytes(vector)
                                : mlir::commfuse::getElementBytes(type));
}

Value KernelBuilder::load(Type type, Ptr from) {
  return LLVM::LoadOp::create(*this, type, from, getBytes(type));
}

Value KernelBuilder::loadOrZero(Type type, Ptr from, Int isValid) {
  return emitIfOrZero(isValid, type, [&] { return load(type, from); });
}

Value KernelBuilder::loadInvariant(Type type, Ptr from) {
  Value loaded = load(type, from);
  loaded.getDefiningOp<LLVM::LoadOp>().setInvariant(true);
  return loaded;
}

void KernelBuilder::store(Value value, Ptr to) {
  LLVM::StoreOp::create(*this, value, to, getBytes(value.getType()));
}

Type KernelBuilder::getTransferType(int64_t bytes) {
  if (bytes <= 4)
    return getIntegerType(8 * bytes);
  return VectorType::get({bytes / 4}, getI32Type());
}

Ptr KernelBuilder::select(Int condition, Ptr ifTrue, Ptr ifFalse) {
  return {*this, LLVM::SelectOp::create(*this, Value(condition), Value(ifTrue),
                                        Value(ifFalse))};
}

Value KernelBuilder::createVector(ArrayRef<Value> elements) {
  Value vector = LLVM::PoisonOp::create(
      *this, VectorType::get(elements.size(), elements.front().getType()));
  for (auto [index, element] : llvm::enumerate(elements))
    vector = LLVM::InsertElementOp::create(*this, vector, element, i32(index));
  return vector;
}

SmallVector<Value> KernelBuilder::unpackStruct(Value aggregate) {
  SmallVector<Value> fields;
  int64_t count =
      cast<LLVM::LLVMStructType>(aggregate.getType()).getBody().size();
  for (int64_t index : llvm::seq(count))
    fields.push_back(LLVM::ExtractValueOp::create(*this, aggregate, index));
  return fields;
}

void KernelBuilder::syncWarp() { NVVM::SyncWarpOp::create(*this, i32(-1)); }

void KernelBuilder::syncTeam() {
  tile::BarrierOp::create(*this, Type(), team.barrier, team.threads, Value());
}

Int KernelBuilder::syncTeamAny(Int condition) {
  return wrap(tile::BarrierOp::create(*this, getI1Type(), team.barrier,
                                      team.threads, Value(condition))
                  .getResult());
}

Value KernelBuilder::emitAssembly(Type result, ValueRange operands,
                                  StringRef text, StringRef constraints) {
  return LLVM::InlineAsmOp::create(*this, result, operands, text, constraints,
                                   /*has_side_effects=*/true,
                                   /*is_align_stack=*/false,
                                   LLVM::TailCallKind::None, /*asm_dialect=*/{},
                                   /*operand_attrs=*/{})
      .getRes();
}

void KernelBuilder::emitIf(Int condition, function_ref<void()> body,
                           function_ref<void()> otherwise) {
  createBranch(*this, condition, body, otherwise);
}

Value KernelBuilder::emitIfOrZero(Int condition, Type type,
                                  function_ref<Value()> body) {
  return emitChoice(condition, type, body, [&]() -> Value {
    return LLVM::ZeroOp::create(*this, type);
  });
}

Value KernelBuilder::emitChoice(Int condition, Type type,
                                function_ref<Value()> body,
                                function_ref<Value()> otherwise) {
  auto branch =
      scf::IfOp::create(*this, type, condition, /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  scf::YieldOp::create(*this, body());
  setInsertionPointToStart(branch.elseBlock());
  scf::YieldOp::create(*this, otherwise());
  return branch.getResult(0);
}

void KernelBuilder::emitFor(Int from, Int to, Int step,
                            function_ref<void(Int)> body) {
  emitFor(from, to, step, {}, [&](Int index, ValueRange) {
    body(index);
    return Carried();
  });
}

void KernelBuilder::forEachInGrid(Int count, function_ref<void(Int)> body) {
  Int first = block().wide() * numThreads() + thread().wide();
  emitFor(first, count, numBlocks().wide() * numThreads(), body);
}

void KernelBuilder::forEachInTeam(Int from, Int to, int64_t atOnce, Type type,
                                  function_ref<Value(Int)> load,
                                  function_ref<void(Int, Value)> use) {
  emitFor(
      from + thread().wide(), to, i64(atOnce * numThreads()), [&](Int first) {
        SmallVector<std::pair<Int, Value>> loaded;
        auto isInside = [&](Int index) {
          return Value(index) == Value(first) ? i1(true) : index < to;
        };
        for (int64_t step : llvm::seq(atOnce)) {
          Int index = step == 0 ? first : first + step * numThreads();
          loaded.emplace_back(index, emitIfOrZero(isInside(index), type,
                                                  [&] { return load(index); }));
        }
        for (auto [index, value] : loaded)
          emitIf(isInside(index), [&] { use(index, value); });
      });
}

KernelBuilder::Carried
KernelBuilder::emitFor(Int from, Int to, Int step, ValueRange initial,
                       function_ref<Carried(Int, ValueRange)> body) {
  auto fill = [&](OpBuilder &nested, Location, Value index,
                  ValueRange carried) {
    InsertionGuard guard(*this);
    setInsertionPointToEnd(nested.getInsertionBlock());
    Carried next = body(wrap(index), carried);
    scf::YieldOp::create(*this, next);
  };
  return scf::ForOp::create(*this, Value(from), Value(to), Value(step), initial,
                            fill)
      .getResults();
}

KernelBuilder::Carried
KernelBuilder::emitWhile(ValueRange initial,
                         function_ref<Int(ValueRange)> condition,
                         function_ref<Carried(ValueRange)> body) {
  auto loop = scf::WhileOp::create(*this, initial.getTypes(), initial, nullptr,
                                   nullptr);
  InsertionGuard guard(*this);
  setInsertionPointToStart(loop.getBeforeBody());
  Value goesOn = condition(loop.getBeforeArguments());
  scf::ConditionOp::create(*this, goesOn, loop.getBeforeArguments());
  setInsertionPointToStart(loop.getAfterBody());
  Carried next = body(loop.getAfterArguments());
  scf::YieldOp::create(*this, next);
  return loop.getResults();
}

KernelBuilder::Carried KernelBuilder::emitUntil(TypeRange types,
                                                function_ref<Carried()> body) {
  auto before = [&](OpBuilder &nested, Location, ValueRange) {
    InsertionGuard guard(*this);
    setInsertionPointToEnd(nested.getInsertionBlock());
    Carried values = body();
    scf::ConditionOp::create(*this, Value(!wrap(values.front())),
                             ArrayRef(values).drop_front());
  };
  auto after = [](OpBuilder &nested, Location loc, ValueRange) {
    scf::YieldOp::create(nested, loc);
  };
  return scf::WhileOp::create(*this, types, ValueRange(), before, after)
      .getResults();
}

Value KernelBuilder::allocate(Type type) {
  // LLVM keeps only the first block's variables in registers.
  InsertionGuard guard(*this);
  setInsertionPointToStart(&function.front());
  return LLVM::AllocaOp::create(*this, getType<LLVM::LLVMPointerType>(), type,
                                Value(i32(1)));
}

Variable::Variable(KernelBuilder &b, Int initial)
    : b(b), type(Value(initial).getType()), slot(b.allocate(type)) {
  set(initial);
}

Int Variable::get() { return b.wrap(LLVM::LoadOp::create(b, type, slot)); }

void Variable::set(Int value) { LLVM::StoreOp::create(b, Value(value), slot); }
