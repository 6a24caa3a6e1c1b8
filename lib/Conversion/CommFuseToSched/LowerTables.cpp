//===- LowerTables.cpp - Table ops as launches ----------------------------===//

#include "Launches.h"

#include "commfuse-rt/TablesAbi.h"
#include "commfuse/Dialect/CommFuse/Tables.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::commfuse;

static SmallVector<Value> createResults(OpBuilder &builder, Operation *op) {
  return llvm::map_to_vector(op->getResults(), [&](Value result) {
    return createEmptyLike(builder, op->getLoc(), result);
  });
}

static LaunchOp createExchangeLaunch(OpBuilder &builder, Location loc,
                                     GroupsAttr groups, ArrayAttr tables,
                                     ValueRange inputs, ValueRange outputs,
                                     bool peer) {
  auto launch =
      LaunchOp::create(builder, loc, LaunchKind::AllToAllV, inputs, outputs);
  launch.setGroupsAttr(groups);
  launch.setTablesAttr(tables);
  launch.setPeer(peer && groups.getSize() > 1 &&
                 groups.getSize() <= abi::kMaxChannelMembers);
  // The members compare their batches, on which their later ops may depend.
  launch.setVaries(getMaxBatch(launch) > 1);
  return launch;
}

/// Leaves every rank knowing of the bad input that any has met.
static void createVote(OpBuilder &builder, Location loc, int64_t ranks,
                       bool peer) {
  if (ranks == 1)
    return;
  auto everyone =
      builder.getAttr<GroupsAttr>(llvm::to_vector(llvm::seq(ranks)), ranks);
  createExchangeLaunch(builder, loc, everyone, builder.getArrayAttr({}), {}, {},
                       peer);
}

template <typename OpTy>
static LaunchOp createEmbeddingLaunch(OpBuilder &builder, OpTy op,
                                      LaunchKind kind, ValueRange inputs,
                                      ValueRange outputs) {
  auto launch = LaunchOp::create(builder, op.getLoc(), kind, inputs, outputs);
  launch.setTablesAttr(op.getEmbeddings());
  launch.setShardsAttr(op.getGroups());
  return launch;
}

static LaunchOp lowerUpdate(OpBuilder &builder, EmbeddingUpdateOp op,
                            bool peer) {
  SmallVector<Value> checked, inputs, tables;
  int64_t entries = 0;
  for (const Embedding &embedding : getEmbeddings(op)) {
    checked.append({embedding.table, embedding.ids, embedding.lengths});
    inputs.append({embedding.ids, embedding.lengths, embedding.pooled});
    tables.push_back(embedding.table);
    entries +=
        abi::countIndexWords(getLargestType(embedding.ids).getNumElements());
  }
  Value room = tensor::EmptyOp::create(builder, op.getLoc(), ArrayRef(entries),
                                       builder.getI32Type());
  LaunchOp index = createEmbeddingLaunch(
      builder, op, LaunchKind::EmbeddingIndex, checked, room);
  createVote(builder, op.getLoc(), op.getGroups().getNumRanks(), peer);
  inputs.append({index.getResult(0), op.getRate()});
  return createEmbeddingLaunch(builder, op, LaunchKind::EmbeddingUpdate, inputs,
                               tables);
}

/// The last op in `block` whose bad input may be known to only some ranks at
/// the block's end. `earlier` is that op at its start.
static Operation *findUnshared(Block &block, Operation *earlier) {
  for (Operation &op : block) {
    auto exchange = dyn_cast<AllToAllVOp>(op);
    if (exchange &&
        exchange.getInputs().size() > exchange.getTransfers().size())
      earlier = exchange.getGroups().getNumGroups() == 1 ? nullptr : &op;
    else if (isa<EmbeddingUpdateOp>(op))
      earlier = nullptr;
    else if (isa<EmbeddingLookupOp>(op))
      earlier = &op;
    // A region may not run, so it can only add to what is unshared.
    for (Region &region : op.getRegions())
      for (Block &nested : region)
        if (Operation *last = findUnshared(nested, nullptr))
          earlier = last;
  }
  return earlier;
}

/// Every launch gets a wait, which hands its results on to the later waits too.
static void lowerStart(RewriterBase &rewriter, StartOp start, int64_t &tokens) {
  IRMapping late;
  rewriter.setInsertionPoint(start.getWait());
  for (LaunchOp launch : start.getOps<LaunchOp>()) {
    auto inputs = llvm::map_to_vector(launch.getInputs(), [&](Value input) {
      return late.lookupOrDefault(input);
    });
    auto wait = LaunchOp::create(rewriter, launch.getLoc(), LaunchKind::Wait,
                                 inputs, launch.getResults());
    late.map(launch.getResults(), wait.getResults());
    launch.setToken(tokens);
    wait.setToken(tokens++);
  }
  for (OpOperand &yielded : start.getBody()->getTerminator()->getOpOperands())
    yielded.set(late.lookupOrDefault(yielded.get()));
  start.unwrap(rewriter);
}

int64_t mlir::commfuse::lowerTableOps(Operation *root, bool forGpu) {
  IRRewriter rewriter(root->getContext());
  SmallVector<StartOp> starts;
  root->walk([&](StartOp start) {
    if (holdsOnlyTables(start))
      starts.push_back(start);
  });
  // Votes go the way that was chosen for exchanges, so that they need nothing
  // more of the machine.
  bool votesOverPeers = false;
  root->walk([&](AllToAllVOp op) { votesOverPeers |= forGpu && op.getPeer(); });
  root->walk([&](func::FuncOp function) {
    // With several blocks, any of them may precede a return.
    Operation *last = nullptr;
    for (Block &block : function.getBody())
      if (Operation *found = findUnshared(block, nullptr))
        last = found;
    for (Block &block : function.getBody()) {
      if (!last || !isa<func::ReturnOp>(block.getTerminator()))
        continue;
      rewriter.setInsertionPoint(block.getTerminator());
      createVote(rewriter, last->getLoc(), findGroups(last).getNumRanks(),
                 votesOverPeers);
    }
  });
  root->walk([&](Operation *op) {
    rewriter.setInsertionPoint(op);
    if (auto exchange = dyn_cast<AllToAllVOp>(op))
      rewriter.replaceOp(op, createExchangeLaunch(
                                 rewriter, op->getLoc(), exchange.getGroups(),
                                 exchange.getTransfers(), exchange.getInputs(),
                                 createResults(rewriter, op),
                                 forGpu && exchange.getPeer()));
    else if (auto lookup = dyn_cast<EmbeddingLookupOp>(op))
      rewriter.replaceOp(op,
                         createEmbeddingLaunch(
                             rewriter, lookup, LaunchKind::EmbeddingLookup,
                             lookup.getInputs(), createResults(rewriter, op)));
    else if (auto update = dyn_cast<EmbeddingUpdateOp>(op))
      rewriter.replaceOp(op, lowerUpdate(rewriter, update, votesOverPeers));
  });
  int64_t tokens = 0;
  for (StartOp start : starts)
    lowerStart(rewriter, start, tokens);
  return tokens;
}
