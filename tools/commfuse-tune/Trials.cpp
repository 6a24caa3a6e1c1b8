//===- Trials.cpp - A program of ops, each with all candidates ------------===//

#include "Trials.h"

#include "Transforms/Fuse/FusionPolicy.h"
#include "Transforms/Fuse/ScheduleSearch.h"
#include "commfuse/CostModel/AllReduces.h"
#include "commfuse/CostModel/Measurements.h"
#include "commfuse/CostModel/Tiles.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;

/// Of the tiles that a schedule can hold, and of those that a profile keeps.
static constexpr size_t kMostTiles = 200, kKeptTiles = 8;

Trials::Trials(ModuleOp program, const CostModel &model,
               std::set<MeasuredOp> &known)
    : module(ModuleOp::create(program.getLoc())), model(model), known(known) {
  auto builder =
      ImplicitLocOpBuilder::atBlockEnd(program.getLoc(), module->getBody());
  builder.getContext()->loadDialect<CommFuseDialect, func::FuncDialect>();
  builder.setInsertionPointToEnd(
      func::FuncOp::create(builder, kEntry, builder.getFunctionType({}, {}))
          .addEntryBlock());
  func::ReturnOp::create(builder);
}

Operation *Trials::isolate(Operation *op, Subject subject) {
  if (subject.largest.size == 0 || !known.insert(subject.largest).second)
    return nullptr;
  subjects.push_back(subject);
  auto builder =
      ImplicitLocOpBuilder::atBlockEnd(op->getLoc(), module->getBody());
  auto function = func::FuncOp::create(
      builder, ("op" + Twine(subjects.size())).str(),
      builder.getFunctionType(op->getOperandTypes(), op->getResultTypes()));
  if (subject.maxBatch > 1)
    function->setAttr(kMaxBatchAttr,
                      builder.getI64IntegerAttr(subject.maxBatch));
  for (auto [index, operand] : llvm::enumerate(op->getOperands()))
    if (varies(operand))
      function.setArgAttr(index, kMaxSizeAttr,
                          builder.getI64IntegerAttr(*findBound(operand)));
  builder.setInsertionPointToEnd(function.addEntryBlock());
  Operation *copy = builder.clone(*op);
  copy->setOperands(function.getArguments());
  copy->setDiscardableAttrs(builder.getDictionaryAttr({}));
  func::ReturnOp::create(builder, copy->getResults());
  return copy;
}

void Trials::addGemm(Operation *op, const Fusion &fusion) {
  if (llvm::any_of(fusion.products, std::mem_fn(&ProductAttr::isEmpty)))
    return;
  Operation *copy =
      isolate(op, {nameForMeasuring(fusion, fusion.maxBatch), fusion.maxBatch});
  if (!copy)
    return;
  const TargetProfile &profile = model.getProfile();
  MLIRContext *context = op->getContext();
  SmallVector<Attribute> rivals = {UnitAttr::get(context)};
  bool hasPeers =
      !fusion.groups ||
      explainNoPeers(profile, fusion.getMembers(), /*nodes=*/1).empty();
  if (hasPeers &&
      explainMissingKernel(model, fusion, /*written=*/nullptr).empty())
    llvm::append_range(
        rivals,
        ArrayRef<TileAttr>(getTiles(profile, fusion)).take_front(kMostTiles));
  copy->removeAttr("tile");
  if (fusion.groups) {
    auto sequence = ScheduleAttr::get(context, ScheduleKind::Sequence);
    copy->setAttr("schedules", SchedulesAttr::get(context, sequence));
    rivals.push_back(sequence);
    if (profile.isGpu())
      llvm::append_range(
          rivals, listPipelines(profile, fusion, /*overLibrary=*/!hasPeers));
  }
  setRivals(copy, rivals);
}

void Trials::addAllReduce(AllReduceOpInterface op) {
  AllReduceModel reduce = AllReduceModel::of(op, model);
  auto copy = cast_if_present<AllReduceOpInterface>(isolate(
      op, {nameForMeasuring(reduce.reduction, reduce.element, reduce.hasNorm,
                            reduce.members, getReducedBytes(op.getReduced())),
           getMaxBatchOf(op.getReduced().front())}));
  if (!copy)
    return;
  copy.setAlgorithmsAttr(
      AlgorithmsAttr::get(op.getContext(), Algorithm::Library));
  copy.setRequired(false);
  setRivals(copy, llvm::map_to_vector(reduce.keepAvailable(kAlgorithms),
                                      [&](Algorithm algorithm) -> Attribute {
                                        return AlgorithmsAttr::get(
                                            op.getContext(), algorithm);
                                      }));
}

/// The model adds the copies that another layout needs.
void Trials::addCollective(PlainCollectiveOpInterface op) {
  Operation *copy = isolate(op, {nameForMeasuring(*model.getCollective(op)),
                                 getMaxBatchOf(op.getInput())});
  if (!copy)
    return;
  auto function = copy->getParentOfType<func::FuncOp>();
  auto flatten = [](Value tensor) {
    RankedTensorType type = getLargestType(tensor);
    return type.clone(varies(tensor) ? ShapedType::kDynamic
                                     : type.getNumElements());
  };
  Builder builder(op);
  function.setType(
      builder.getFunctionType(flatten(op.getInput()), flatten(op.getResult())));
  copy->getOperand(0).setType(flatten(op.getInput()));
  copy->getResult(0).setType(flatten(op.getResult()));
  if (varies(op.getInput()))
    function.setArgAttr(0, kMaxSizeAttr,
                        builder.getI64IntegerAttr(
                            getLargestType(op.getInput()).getNumElements()));
  for (StringRef axis : {"dim", "split_dim", "concat_dim"})
    if (copy->hasAttr(axis))
      copy->setAttr(axis, builder.getI64IntegerAttr(0));
  setRivals(copy, builder.getUnitAttr());
}

void Trials::addOpsOf(ModuleOp decided) {
  CommFuseDialect::RanksAttrHelper(decided.getContext())
      .setAttr(*module,
               Builder(decided).getI64IntegerAttr(getNumRanks(decided)));
  decided.walk([&](Operation *op) {
    if (auto collective = dyn_cast<CollectiveOpInterface>(op);
        collective && collective.getGroups().getSize() == 1)
      return;
    TypeSwitch<Operation *>(op)
        .Case<GemmOp, AllGatherGemmOp, GemmReduceScatterOp>(
            [&](auto gemm) { addGemm(op, gemm.getFusion()); })
        .Case([&](AllReduceOpInterface reduce) { addAllReduce(reduce); })
        .Case([&](PlainCollectiveOpInterface plain) { addCollective(plain); });
  });
}

/// Drops the kernels that are not among the fastest at the largest size.
static void keepFastestTiles(std::map<MeasuredOp, MeasuredTimes> &sizes) {
  std::multimap<double, std::string> kernels;
  for (const auto &[name, us] : sizes.rbegin()->second)
    if (StringRef(name).starts_with(
            stringifyScheduleKind(ScheduleKind::Kernel)))
      kernels.emplace(us, name);
  for (const auto &[us, name] :
       llvm::drop_begin(kernels, std::min(kKeptTiles, kernels.size())))
    for (MeasuredTimes &times : llvm::make_second_range(sizes))
      times.erase(name);
}

llvm::Error Trials::record(const json::Array &tuning,
                           TargetProfile &into) const {
  if (tuning.size() != subjects.size())
    return llvm::createStringError("the run has timed %zu ops of %zu",
                                   tuning.size(), subjects.size());
  for (auto [subject, entry] : llvm::zip_equal(subjects, tuning)) {
    std::map<MeasuredOp, MeasuredTimes> sizes;
    const json::Array *times = entry.getAsObject()->getArray("times");
    for (const json::Value &row : times ? *times : json::Array()) {
      const json::Object &fields = *row.getAsObject();
      MeasuredOp op = subject.largest;
      op.size = op.size / subject.maxBatch * *fields.getInteger("batch");
      sizes[op][fields.getString("candidate")->str()] =
          *fields.getNumber("time_us");
    }
    if (sizes.empty())
      continue;
    keepFastestTiles(sizes);
    for (auto &[op, measured] : sizes)
      into.measurements[op] = std::move(measured);
  }
  return llvm::Error::success();
}
