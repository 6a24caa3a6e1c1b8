//===- Schedule.cpp - An order that hides collectives ---------------------===//
//
// A list scheduler. Each collective in turn gets its inputs computed, ahead of
// their places if memory allows, and is started. Where its result is needed
// before it is due, other work that is ready fills the gap.
//
//===----------------------------------------------------------------------===//

#include "Schedule.h"

#include "commfuse/CostModel/Timeline.h"

#include <deque>
#include <set>

using namespace mlir;
using namespace mlir::commfuse;

static int64_t sumBytes(ValueRange values) {
  int64_t bytes = 0;
  for (Value value : values)
    if (isa<ShapedType>(value.getType()))
      bytes += getSizeInBytes(value);
  return bytes;
}

namespace {
class Scheduler {
public:
  Scheduler(ArrayRef<Operation *> ops, int64_t budget, const CostModel &model)
      : budget(budget) {
    DenseMap<Operation *, size_t> places;
    for (Operation *op : ops) {
      size_t place = places[op] = nodes.size();
      Node node{op, predictUs(op, model), communicates(op)};
      // What takes no time is a view, or no tensor.
      node.bytes = node.us > 0 ? sumBytes(op->getResults()) : 0;
      op->walk([&](Operation *user) {
        for (Value operand : user->getOperands())
          if (auto found = places.find(operand.getDefiningOp());
              found != places.end())
            node.inputs.insert(found->second);
      });
      node.inputsMissing = node.inputs.size();
      for (size_t input : node.inputs)
        nodes[input].users.push_back(place);
      if (node.inputs.empty() && !node.communicates)
        ready.insert(place);
      nodes.push_back(std::move(node));
    }
  }

  SmallVector<Step> run() && {
    for (size_t place : llvm::seq(nodes.size()))
      if (nodes[place].communicates)
        reach(place);
    while (oldest < nodes.size())
      issue(oldest);
    awaitAll();
    return std::move(steps);
  }

private:
  struct Node {
    Operation *op;
    double us;
    bool communicates;
    int64_t bytes = 0;
    llvm::SmallSetVector<size_t, 4> inputs;
    SmallVector<size_t> users;
    size_t inputsMissing = 0;
    bool isIssued = false;
  };

  struct Flight {
    size_t place;
    double dueUs, workAtStartUs;
  };

  /// The collective at `place`, and what it needs that has not been issued.
  std::set<size_t> findNeeded(size_t place) const {
    std::set<size_t> needed = {place};
    for (SmallVector<size_t> open = {place}; !open.empty();)
      for (size_t input : nodes[open.pop_back_val()].inputs)
        if (!nodes[input].isIssued && needed.insert(input).second)
          open.push_back(input);
    return needed;
  }

  /// Issues the collective at `place`.
  void reach(size_t place) {
    // One to run while the last is used is enough to keep the links busy.
    constexpr size_t kMostAhead = 2;
    Node &collective = nodes[place];
    bool isStarted = StartOp::takes(collective.op);
    int64_t held = sumBytes(collective.op->getOperands());
    for (size_t next : findNeeded(place)) {
      auto mustCatchUp = [&] {
        return !isStarted || collectivesAhead >= kMostAhead ||
               extraBytes + nodes[next].bytes + held > budget;
      };
      while (oldest < next && mustCatchUp())
        issue(oldest);
      if (next != place && !nodes[next].isIssued)
        issue(next);
    }
    if (isStarted && extraBytes + held > budget)
      awaitAll();
    if (!isStarted || extraBytes + held > budget) {
      awaitAll();
      return issue(place);
    }

    awaitInputs(place);
    if (flights.empty())
      busySince = {steps.size(), workUs};
    linkFreeUs = std::max(linkFreeUs, nowUs) + collective.us;
    flights.push_back({place, linkFreeUs, workUs});
    steps.push_back({Step::Start, collective.op});
    extraBytes += held;
    markIssued(place);
  }

  void issue(size_t place) {
    awaitInputs(place);
    Node &node = nodes[place];
    // It may have filled a gap meanwhile.
    if (node.isIssued)
      return;
    steps.push_back({Step::Run, node.op});
    nowUs += node.us;
    workUs += node.us;
    markIssued(place);
    markDone(place);
  }

  void awaitInputs(size_t place) {
    while (nodes[place].inputsMissing > 0)
      awaitOldest();
  }

  void awaitAll() {
    while (!flights.empty())
      awaitOldest();
  }

  void awaitOldest() {
    Flight flight = flights.front();
    while (nowUs < flight.dueUs && !ready.empty() &&
           (*ready.begin() == oldest ||
            extraBytes + nodes[*ready.begin()].bytes <= budget))
      issue(*ready.begin());

    flights.pop_front();
    Operation *op = nodes[flight.place].op;
    steps.push_back({Step::Wait, op, workUs - flight.workAtStartUs});
    nowUs = std::max(nowUs, flight.dueUs);
    extraBytes -= sumBytes(op->getOperands());
    markDone(flight.place);
    if (flights.empty() && workUs == busySince.second)
      serializeFrom(busySince.first);
  }

  /// For collectives that had nothing to overlap with.
  void serializeFrom(size_t first) {
    auto isWait = [](const Step &step) { return step.kind == Step::Wait; };
    steps.erase(std::remove_if(steps.begin() + first, steps.end(), isWait),
                steps.end());
    for (Step &step : llvm::drop_begin(steps, first))
      step.kind = Step::Run;
  }

  void markIssued(size_t place) {
    nodes[place].isIssued = true;
    ready.erase(place);
    extraBytes += nodes[place].bytes;
    collectivesAhead += nodes[place].communicates;
    for (; oldest < nodes.size() && nodes[oldest].isIssued; ++oldest) {
      extraBytes -= nodes[oldest].bytes;
      collectivesAhead -= nodes[oldest].communicates;
    }
  }

  void markDone(size_t place) {
    for (size_t user : nodes[place].users)
      if (--nodes[user].inputsMissing == 0 && !nodes[user].communicates)
        ready.insert(user);
  }

  int64_t budget;
  std::vector<Node> nodes;
  SmallVector<Step> steps;
  /// Local ops whose inputs are all there.
  std::set<size_t> ready;
  std::deque<Flight> flights;
  /// The first op that has not been issued.
  size_t oldest = 0;
  /// The results of ops issued ahead of it, and the inputs of those in flight.
  int64_t extraBytes = 0;
  size_t collectivesAhead = 0;
  double nowUs = 0, workUs = 0, linkFreeUs = 0;
  /// The step and the work done when the links were last idle.
  std::pair<size_t, double> busySince;
};
} // namespace

Schedule::Schedule(Block &block, Block::iterator begin, Block::iterator end,
                   int64_t memoryBytes, const CostModel &model)
    : block(block), end(end),
      written(llvm::make_pointer_range(llvm::make_range(begin, end))),
      steps(Scheduler(written, memoryBytes, model).run()) {}

bool Schedule::hasStarts() const {
  return llvm::any_of(
      steps, [](const Step &step) { return step.kind == Step::Start; });
}

void Schedule::apply() {
  for (const Step &step : steps) {
    Operation *placed = step.op;
    if (step.kind == Step::Start) {
      IRRewriter rewriter(step.op);
      placed = starts[step.op] = StartOp::wrap(rewriter, step.op);
    } else if (step.kind == Step::Wait) {
      placed = starts[step.op].getWait();
    }
    placed->moveBefore(&block, end);
  }
}

void Schedule::undo() {
  for (StartOp start : llvm::make_second_range(starts)) {
    IRRewriter rewriter(start);
    start.unwrap(rewriter);
  }
  starts.clear();
  for (Operation *op : written)
    op->moveBefore(&block, end);
}
