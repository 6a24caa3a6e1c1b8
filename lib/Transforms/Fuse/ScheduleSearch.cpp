//===- ScheduleSearch.cpp - The fastest schedules of a fused op -----------===//

#include "ScheduleSearch.h"
#include "FusionPolicy.h"

#include "commfuse/CostModel/SizeSwitch.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::formatv;

static constexpr double kLeastGain = 0.03;

ScheduleSearch::ScheduleSearch(const CostModel &model, const Fusion &fusion,
                               Freedom given)
    : model(model), fusion(fusion), freedom(given),
      context(fusion.groups.getContext()),
      withoutPeers(explainNoPeers(model.getProfile(), fusion.getMembers(),
                                  model.countNodes(fusion.groups))) {
  if (!model.getProfile().isGpu())
    return;
  if (withoutPeers.empty() && freedom.gemm != GemmMode::Library)
    addKernel();
  FusionPlan written = freedom.written;
  keepsWritten = written.schedules &&
                 llvm::all_of(written.schedules, [&](ScheduleAttr each) {
                   return suitsTarget(each);
                 });
  if (keepsWritten)
    candidates = {written.getLargest(context)};
  else if (!tile ||
           (freedom.gemm == GemmMode::Auto && !written.tile &&
            !findTunedTile(model.getProfile(), fusion.kind, fusion.products)))
    candidates.append(listPipelines(/*overLibrary=*/!withoutPeers.empty()));
  best = chooseAt(candidates, fusion.maxBatch);
}

bool ScheduleSearch::suitsTarget(ScheduleAttr schedule) const {
  if (schedule.getKind() == ScheduleKind::Kernel)
    return static_cast<bool>(tile);
  if (schedule.needsPeers())
    return withoutPeers.empty() &&
           !(tile && freedom.gemm == GemmMode::Generated);
  return true;
}

void ScheduleSearch::addKernel() {
  for (ProductAttr product : fusion.products)
    if (withoutKernel.empty())
      withoutKernel =
          explainMissingKernel(model, product, freedom.written.tile);
  if (!withoutKernel.empty())
    return;
  ScheduleAttr kernel =
      candidates.emplace_back(ScheduleAttr::get(context, ScheduleKind::Kernel));
  tile = chooseTile(
      model, fusion.kind, fusion.products, freedom.written.tile,
      [&](TileAttr trial) {
        return model.time(fusion, kernel, trial, fusion.maxBatch).endUs;
      });
}

SmallVector<ScheduleAttr>
ScheduleSearch::listPipelines(bool overLibrary) const {
  // Each further collective of the library adds its whole latency.
  constexpr int64_t kMostLibraryChunks = 4, kMostChunks = 16;
  // Room for a kernel that waits, and for GEMMs whose clusters are pairs.
  constexpr int64_t kMargin = 2;
  SmallVector<ScheduleAttr> pipelines;
  auto add = [&](int64_t chunks, int64_t margin) {
    pipelines.push_back(ScheduleAttr::get(context, ScheduleKind::Pipeline,
                                          chunks, margin, overLibrary, 0));
  };
  int64_t members = fusion.getMembers();
  if (overLibrary) {
    for (int64_t chunks = 2;
         chunks <= std::min(kMostLibraryChunks, fusion.getRows() / members);
         ++chunks)
      add(chunks, 0);
    if (pipelines.empty())
      pipelines.push_back(ScheduleAttr::get(context, ScheduleKind::Sequence));
    return pipelines;
  }
  for (int64_t chunks = 2; chunks <= members; ++chunks) {
    if (members % chunks != 0 || (chunks > kMostChunks && !pipelines.empty()))
      continue;
    add(chunks, 0);
    if (model.getProfile().multiprocessors > 2 * kMargin)
      add(chunks, kMargin);
  }
  return pipelines;
}

double ScheduleSearch::timeAt(ScheduleAttr schedule, int64_t batch) const {
  ScheduleTimes times = model.time(fusion, schedule, tile, batch);
  // Calls that follow each other go no faster than the host issues their steps.
  double us =
      std::max(times.endUs, times.hostCalls * model.getProfile().hostCallUs);
  bool absorbs = schedule && schedule.getKind() == ScheduleKind::Kernel;
  return us + (absorbs ? 0 : freedom.epiloguesUs * batch / fusion.maxBatch);
}

ScheduleAttr ScheduleSearch::chooseAt(ArrayRef<ScheduleAttr> among,
                                      int64_t batch) const {
  // A kernel takes fewer calls of the host, so a pipeline must be clearly
  // faster.
  auto weigh = [&](ScheduleAttr each) {
    return timeAt(each, batch) *
           (tile && each.getKind() == ScheduleKind::Pipeline &&
                    each.needsPeers()
                ? 1 + kLeastGain
                : 1);
  };
  return *llvm::min_element(among, [&](ScheduleAttr a, ScheduleAttr b) {
    return weigh(a) < weigh(b);
  });
}

void ScheduleSearch::appendSwitch(ArrayRef<ScheduleAttr> among,
                                  SmallVector<ScheduleAttr> &schedules) const {
  // Schedules whose waves round differently trade places all the time, so one
  // is kept until another is clearly faster.
  ScheduleAttr kept = chooseAt(among, fusion.maxBatch);
  SizeSwitch<ScheduleAttr> bySize(fusion.maxBatch, [&](int64_t batch) {
    ScheduleAttr fastest = chooseAt(among, batch);
    return timeAt(fastest, batch) < (1 - kLeastGain) * timeAt(kept, batch)
               ? fastest
               : kept;
  });
  for (auto [schedule, limit] : llvm::zip(bySize.choices, bySize.limits))
    schedules.push_back(
        schedule.withLimit(limit * (fusion.getRows() / fusion.maxBatch)));
  schedules.push_back(bySize.choices.back());
}

FusionPlan ScheduleSearch::makePlan() const {
  if (!best)
    return {};
  if (keepsWritten)
    return {freedom.written.tile, freedom.written.schedules};
  ScheduleAttr sequence = ScheduleAttr::get(context, ScheduleKind::Sequence);
  SmallVector<ScheduleAttr> schedules, among(candidates);
  if (freedom.allowsSequence && fusion.maxBatch > 1)
    among.push_back(sequence);
  // A switch has one pipeline, as each costs memory and plans of the library.
  auto keepOnePipeline = [&](SmallVector<ScheduleAttr> &list) {
    auto isPipeline = [](ScheduleAttr each) {
      return each.getKind() == ScheduleKind::Pipeline;
    };
    auto pipelines = llvm::filter_to_vector(list, isPipeline);
    if (pipelines.empty())
      return;
    ScheduleAttr chosen = chooseAt(pipelines, fusion.maxBatch);
    llvm::erase_if(list, [&](ScheduleAttr each) {
      return isPipeline(each) && each != chosen;
    });
  };
  keepOnePipeline(among);
  appendSwitch(among, schedules);
  if (schedules.back().needsPeers()) {
    among = {sequence};
    among.append(listPipelines(/*overLibrary=*/true));
    keepOnePipeline(among);
    if (chooseAt(among, fusion.maxBatch) != sequence)
      appendSwitch(among, schedules);
  }
  bool hasKernel = llvm::any_of(schedules, [](ScheduleAttr each) {
    return each.getKind() == ScheduleKind::Kernel;
  });
  bool isOnlyKernel = hasKernel && schedules.size() == 1;
  return {hasKernel ? tile : nullptr,
          isOnlyKernel ? nullptr : SchedulesAttr::get(context, schedules)};
}

static std::string describeSchedule(ScheduleAttr schedule) {
  switch (schedule.getKind()) {
  case ScheduleKind::Sequence:
    return "the library's sequence";
  case ScheduleKind::Kernel:
    return "the generated kernel";
  case ScheduleKind::Pipeline:
    return formatv(
        "a pipeline of {0} chunk{1} over {2}{3}", schedule.getChunks(),
        schedule.getChunks() == 1 ? "" : "s",
        schedule.getLibrary() ? "the library's collectives" : "copy engines",
        schedule.getMargin() ? formatv(" that leaves {0} multiprocessors free",
                                       schedule.getMargin())
                                   .str()
                             : "");
  }
  llvm_unreachable("unknown schedule");
}

std::string ScheduleSearch::describe(FusionPlan plan) const {
  if (!best)
    return withoutPeers.empty() ? ""
                                : "; a group spans nodes, so each shard is "
                                  "multiplied as it travels";
  std::string text = "; the fused form is " + describeSchedule(best);
  auto others = llvm::filter_to_vector(candidates, [&](ScheduleAttr each) {
    return each.getKind() != best.getKind();
  });
  if (!others.empty()) {
    ScheduleAttr next = chooseAt(others, fusion.maxBatch);
    text += formatv(", and {0} takes {1:F1} us", describeSchedule(next),
                    timeAt(next, fusion.maxBatch));
  }
  for (const std::string &lack : {withoutPeers, withoutKernel})
    if (!lack.empty())
      text += "; " + lack;
  if (!plan.tile && !plan.schedules)
    return text;

  bool isFallback = false;
  for (ScheduleAttr schedule :
       plan.schedules ? plan.schedules.getValue() : ArrayRef(best)) {
    if (schedule.getUpTo() != 0 && !isFallback)
      text += formatv("; up to {0} rows it takes {1}", schedule.getUpTo(),
                      describeSchedule(schedule));
    else if (schedule.getUpTo() == 0 && std::exchange(isFallback, true))
      return text + "; without peer memory it takes " +
             describeSchedule(schedule);
  }
  return best.needsPeers()
             ? text + "; without peer memory it takes the library's sequence"
             : text;
}
