//===- Warp.cpp - Runs the 32 threads of a warp ---------------------------===//

#include "sim/machine/Warp.h"

#include "sim/machine/Launch.h"

#include <algorithm>
#include <utility>

namespace commfuse::runtime::sim {

/// Polling is more likely to be fruitless than other work.
constexpr unsigned kPollingWeight = 20;

static LaneMask lanesOf(const Launch &launch, unsigned warp) {
  uint64_t threads = volumeOf(launch.shape.block) - warp * kWarpSize;
  return threads >= kWarpSize ? kAllLanes : maskOf(threads) - 1;
}

Warp::Warp(Block &block, unsigned index)
    : block(block), world(block.launch.world), index(index),
      agent(block.agent.withWarp(index)),
      ownedRegisters(registersPerThread(*block.launch.kernel)),
      kernel(*block.launch.kernel),
      local(kernel.localBytes * kWarpSize, kPoison),
      current(kernel.code.data()), launched(lanesOf(block.launch, index)),
      live(launched) {
  Lanes poison;
  poison.fill(~uint64_t{0});
  registers.assign(kernel.registerCount, poison);
  for (auto [value, reg] : kernel.constants)
    registers[reg].fill(value);
  for (auto [read, reg] : kernel.specials)
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      registers[reg][lane] = read(*this, lane);
  paths.push_back({0, live});
  learn(live, block.launch.known);
}

LaneMask Warp::evaluate(const Predicate &predicate) const {
  LaneMask lanes = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    lanes |= LaneMask(registers[predicate.reg][lane] & 1) << lane;
  return predicate.negated ? ~lanes : lanes;
}

std::span<std::byte> Warp::localMemory(unsigned lane) {
  return std::span(local).subspan(lane * kernel.localBytes, kernel.localBytes);
}

Access Warp::accessBy(LaneMask lanes, Effect effect) const {
  return {.agent = agent,
          .tick = world.ticker.now(),
          .lanes = lanes,
          .line = current->line,
          .origin = block.launch.origin,
          .gpu = uint8_t(block.launch.gpu.ordinal),
          .effect = effect,
          .clusterSize = uint8_t(block.launch.clusterSize())};
}

void Warp::countRequest(const Places &places, LaneMask lanes, unsigned bytes,
                        Effect effect) const {
  Counters &counters = block.launch.counters;
  if (unsigned conflicts = counters.countRequest(places, lanes, bytes, effect))
    counters.bankConflicts[{current->line, current->opcode}] += conflicts;
}

Clock Warp::knowledgeOf(LaneMask lanes) const {
  Clock all;
  const Clock *previous = &all;
  forEachLane(lanes, [&](unsigned lane) {
    const Clock &known = threads[lane].order.known;
    if (!known.isSameAs(*previous))
      all.join(known);
    previous = &known;
  });
  return all;
}

std::vector<Fact> Warp::factsAbout(LaneMask lanes, Guarantee guarantee) const {
  Fact fact{agent};
  fact.upTo[guarantee] = world.ticker.advance();
  if (lanes == launched)
    return {fact};
  std::vector<Fact> facts;
  forEachLane(lanes, [&](unsigned lane) {
    facts.push_back({agent.withLane(lane), fact.upTo});
  });
  return facts;
}

Clock Warp::pastOf(LaneMask lanes) const {
  Clock past = knowledgeOf(lanes);
  past.join(Clock(factsAbout(lanes)));
  return past;
}

void Warp::learn(LaneMask lanes, const Clock &clock) {
  forEachLane(lanes, [&](unsigned lane) { threads[lane].order.known = clock; });
}

void Warp::suspendUntil(std::function<bool()> attempt, std::string purpose) {
  if (attempt())
    return;
  suspend();
  retry = std::move(attempt);
  retryPurpose = std::move(purpose);
}

Step Warp::step() {
  if (retry && retry()) {
    retry = nullptr;
    resume();
  }
  if (suspended || !live)
    return Step::Blocked;
  wakePaths();
  unsigned executed = 0;
  for (; executed < world.schedule.quantum() && !suspended; ++executed) {
    Path *path = choosePath();
    if (!path)
      break;
    execute(*path);
  }
  block.launch.counters.warpInstructions += executed;
  world.fruitlessWork += executed;
  if (!spin.isWatching() || !executed)
    return executed ? Step::Ran : Step::Blocked;
  // Perhaps a wait that counts its rounds, and so never repeats itself.
  world.fruitlessWork += uint64_t{executed} * kPollingWeight;
  if (Path *path = choosePath())
    path->state = Path::Yielding;
  return Step::Yielded;
}

void Warp::wakePaths() {
  bool anyReady = false;
  for (Path &path : paths) {
    if (path.state == Path::Spinning &&
        std::ranges::any_of(path.polls, &Poll::hasChanged))
      path.state = Path::Ready;
    anyReady |= path.state == Path::Ready;
  }
  for (Path &path : paths)
    if (path.state == Path::Yielding && (!anyReady || world.schedule.below(2)))
      path.state = Path::Ready;
}

void Warp::mergePaths() {
  std::ranges::sort(paths, {}, &Path::pc);
  for (size_t i = paths.size() - 1; i > 0; --i) {
    if (paths[i].pc != paths[i - 1].pc)
      continue;
    paths[i - 1] = {paths[i].pc, paths[i].lanes | paths[i - 1].lanes};
    paths.erase(paths.begin() + i);
  }
}

Warp::Path *Warp::choosePath() {
  if (paths.size() > 1)
    mergePaths();
  auto ready = std::ranges::find(paths, Path::Ready, &Path::state);
  return ready == paths.end() ? nullptr : &*ready;
}

void Warp::execute(Path &path) {
  current = &kernel.code[path.pc];
  spin.noteInstruction();
  LaneMask lanes = path.lanes;
  if (current->guard)
    lanes &= evaluate(*current->guard);

  if (!lanes) {
    ++path.pc;
  } else if (current->flow == Instruction::Branch) {
    branch(path, lanes);
  } else if (current->flow == Instruction::Exit) {
    exit(path, lanes);
  } else if (current->members) {
    gather(split(path, lanes), lanes);
  } else {
    ++path.pc;
    perform(lanes);
  }
}

void Warp::perform(LaneMask lanes) {
  auto toggleResults = [&] {
    if (spin.isWatching())
      for (Reg reg : current->defs)
        spin.toggle(reg, registers[reg], lanes);
  };
  accumulators.check(*this, lanes);
  toggleResults();
  current->action(*this, lanes);
  toggleResults();
}

Warp::Path &Warp::split(Path &path, LaneMask kept) {
  if (kept == path.lanes)
    return path;
  uint32_t pc = path.pc++;
  path.lanes &= ~kept;
  return paths.emplace_back(Path{pc, kept});
}

void Warp::branch(Path &path, LaneMask taken) {
  bool backward = current->target <= path.pc;
  Path &taker = split(path, taken);
  taker.pc = current->target;
  if (!backward || !spin.isWatching())
    return;
  uint64_t position = 0;
  for (const Path &each : paths)
    position ^= mixBits(uint64_t{each.pc} << kWarpSize | each.lanes);
  if (spin.hasComeRound(position)) {
    taker.state = Path::Spinning;
    taker.polls = spin.takePolls();
  }
}

void Warp::exit(Path &path, LaneMask lanes) {
  split(path, lanes).lanes = 0;
  std::erase_if(paths, [](const Path &each) { return !each.lanes; });
  for (Path &each : paths)
    if (each.state == Path::Gathering)
      each.state = Path::Ready;
  forEachLane(lanes, [&](unsigned lane) {
    if (threads[lane].bulkCopies.isReading())
      fault(lane, "the thread exits while its bulk copy reads shared memory");
    threads[lane].copies.drain(world);
    threads[lane].bulkCopies.drain(world);
  });
  live &= ~lanes;
  noteEffect();
  world.noteProgress();
  if (!live)
    block.noteExit(*this);
}

void Warp::gather(Path &path, LaneMask lanes) {
  LaneMask needed = 0;
  forEachLane(lanes, [&](unsigned lane) {
    LaneMask members = registers[*current->members][lane];
    if (!(members & maskOf(lane)))
      fault(lane, "the thread is not in its member mask ", hex(members));
    needed |= members & live;
  });
  path.state = Path::Gathering;
  auto meets = [&](const Path &other) {
    return &other == &path ||
           (current->meetsAnywhere && other.state == Path::Gathering &&
            (other.lanes & needed) &&
            kernel.code[other.pc].opcode == current->opcode);
  };
  for (const Path &other : paths)
    lanes |= meets(other) ? other.lanes : 0;
  if (needed & ~lanes)
    return;
  for (Path &other : paths)
    if (meets(other))
      other = {other.pc + 1, other.lanes};
  perform(lanes);
}

bool Warp::waitsOnOutside() const {
  return std::ranges::any_of(paths, [](const Path &path) {
    return path.state == Path::Spinning &&
           std::ranges::any_of(path.polls, &Poll::isExternal);
  });
}

void Warp::describeWaits(std::ostream &out) const {
  for (const Path &path : paths) {
    const Instruction &at = suspended ? *current : kernel.code[path.pc];
    Access who = accessBy(suspended ? live : path.lanes);
    who.line = at.line;
    out << world.identify(who);
    if (suspended) {
      out << " waits in " << at.opcode
          << (retry ? retryPurpose : block.barriers.describeWait(*this))
          << "\n";
      return;
    }
    if (path.state == Path::Gathering)
      out << " waits in " << at.opcode << " for the rest of its warp";
    else
      out << (path.state == Path::Spinning ? " spins" : " is still running");
    const char *lead = " on ";
    for (const Poll &poll : path.polls)
      if (poll.place.region && path.state == Path::Spinning)
        out << std::exchange(lead, " and ") << block.describePoll(poll);
    out << "\n";
  }
}

} // namespace commfuse::runtime::sim
