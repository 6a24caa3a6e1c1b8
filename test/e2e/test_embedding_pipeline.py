"""Pipelined loops over batches against the serial loop in NumPy, and the DLRM against PyTorch."""

import json
import re

import dlrm
import numpy as np
import pytest
from e2e_support import execute, keyed, manifest_of, small_integers
from e2e_tables import PATHS, SIM, assert_same_bits, descend, on_each_rank, pool
from runtime_support import run
from safetensors.numpy import save_file

ORDERS = ["before-dist", "after-dist"]
MOST_BATCHES, ROWS, BAGS, DIM = 6, 5, 3, 4
RATE = 4.0


def loops(room=8):
    """Each function takes one batch more than it should consume."""
    types = f"""
    !table = tensor<{ROWS}x{DIM}xf32>
    !rows = tensor<2x{BAGS}x{DIM}xf32>
    !log = tensor<{MOST_BATCHES}x2x{BAGS}x{DIM}xf32>
    !ids = tensor<{2 * room}xi32>
    !lengths = tensor<2x{BAGS}xi32>
    """
    table = f'<mean row_wise "t" {2 * ROWS}>'
    learn = f"""
      %slope = arith.mulf %y, %w : !rows
      %back = commfuse.all_to_all %slope split 0 concat 0 over [[0, 1]] : !rows -> !rows
      %t2 = commfuse.embedding_update [(%t, %in#0, %in#1, %back) {table}] rate %rate over [[0, 1]]
          : (!table, !ids, !lengths, !rows, tensor<f32>) -> !table
      %sum = commfuse.all_reduce sum %y over [[0, 1]] : !rows
      %w2 = arith.subf %w, %sum : !rows"""
    text = types
    for name, body, state in [("train", learn, "%t2, %w2"), ("eval", "", "%t, %w")]:
        text += f"""
    func.func @{name}(%table: !table, %weight: !rows,
        %ids: tensor<?x{room}xi32> {{commfuse.max_size = {MOST_BATCHES}}},
        %lengths: tensor<?x1x{BAGS}xi32> {{commfuse.max_size = {MOST_BATCHES}}})
        -> (!table, !rows, !log) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %rate = arith.constant dense<{RATE}> : tensor<f32>
      %blank = arith.constant dense<0.0> : !log
      %batches = tensor.dim %ids, %c0 : tensor<?x{room}xi32>
      %trips = arith.subi %batches, %c1 : index
      %last:3 = scf.for %i = %c0 to %trips step %c1
          iter_args(%t = %table, %w = %weight, %log = %blank) -> (!table, !rows, !log) {{
      %own = tensor.extract_slice %ids[%i, 0] [1, {room}] [1, 1]
          : tensor<?x{room}xi32> to tensor<{room}xi32>
      %bags = tensor.extract_slice %lengths[%i, 0, 0] [1, 1, {BAGS}] [1, 1, 1]
          : tensor<?x1x{BAGS}xi32> to tensor<1x{BAGS}xi32>
      %in:2 = commfuse.all_to_all_v [(%own, %bags) <padded "ids">] over [[0, 1]]
          : (tensor<{room}xi32>, tensor<1x{BAGS}xi32>) -> (!ids, !lengths)
      %p = commfuse.embedding_lookup [(%t, %in#0, %in#1) {table}] over [[0, 1]]
          : (!table, !ids, !lengths) -> !rows
      %y = commfuse.all_to_all %p split 0 concat 0 over [[0, 1]] : !rows -> !rows
      %log2 = tensor.insert_slice %y into %log[%i, 0, 0, 0] [1, 2, {BAGS}, {DIM}] [1, 1, 1, 1]
          : !rows into !log
      {body}
      scf.yield {state}, %log2 : !table, !rows, !log
      }}
      return %last#0, %last#1, %last#2 : !table, !rows, !log
    }}"""
    return text


# Its temporaries leave NaNs, which are also wild ids, all over the scratch arena.
POISON = """
func.func @poison() -> tensor<4xi32> {
  %x = arith.constant dense<-1> : tensor<4096xi32>
  %y = commfuse.all_to_all %x split 0 concat 0 over [[0, 1]] : tensor<4096xi32> -> tensor<4096xi32>
  %z = tensor.extract_slice %y[0] [4] [1] : tensor<4096xi32> to tensor<4xi32>
  return %z : tensor<4xi32>
}"""


def draw_state(rng):
    shapes = [(ROWS, DIM), (2, BAGS, DIM)]
    return [[small_integers(rng, "f32", *shape) / 64 for _ in range(2)] for shape in shapes]


def draw_batches(rng, trips, room=8):
    """Every batch has id 4, whose row is updated each time. The one too many is bad input."""
    ids = rng.integers(0, 2 * ROWS, (2, trips + 1, room), np.int32)
    lengths = rng.integers(0, 3, (2, trips + 1, 1, BAGS), np.int32)
    ids[:, :, 0], lengths[..., 0], lengths[:, trips] = 4, 2, -1
    return [list(ids), list(lengths)]


def serial(name, tables, weights, ids, lengths):
    logs = np.zeros((2, MOST_BATCHES, 2, BAGS, DIM), np.float32)
    for trip in range(len(ids[0]) - 1):
        bags = np.concatenate([own[trip] for own in lengths])
        used = np.concatenate([ids[rank][trip][: bags[rank].sum()] for rank in range(2)])
        pooled = np.stack([pool(tables[r], used, bags, "mean", r * ROWS) for r in range(2)])
        logs[:, trip] = y = pooled.swapaxes(0, 1)
        if name == "train":
            back = (y * weights).swapaxes(0, 1)
            tables = [
                descend(tables[r], used, bags, back[r], RATE, "mean", r * ROWS) for r in range(2)
            ]
            weights = [own - (y[0] + y[1]) for own in weights]
    return [tables, weights, list(logs)]


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("order", ORDERS)
def test_every_batch_is_consumed_once_and_in_order(device, order):
    rng = np.random.default_rng(0)
    first = state = draw_state(rng)
    calls, expected = [], []
    for trips in [0, 1, 2, 3, 5]:
        for name in ["train", "eval", "train"]:
            calls.append((name, draw_batches(rng, trips)))
            expected.append(serial(name, *state, *calls[-1][1]))
            state = [expected[-1][0], first[1]]

    def work(session, rank):
        table, weight = (session.put(own[rank]) for own in first)
        spare, *results = (session.put(own[rank]) for own in expected[0])
        junk = session.put(np.zeros(4, np.int32))
        for (name, batches), wanted in zip(calls, expected, strict=True):
            session.call("poison", [], [junk])
            arguments = [table, weight, *(session.put(own[rank]) for own in batches)]
            session.call(name, arguments, [table if name == "train" else spare, *results])
            assert_same_bits([map(session.get, [table, *results])], [[w[rank] for w in wanted]])
        return json.loads(session.native.report())["async"]

    reports = on_each_rank(loops() + POISON, device, work, lookup_order=order)
    # A lookup and an exchange in each of 10 pipelined trips, and 7 prefetches, thrice.
    assert reports[0]["starts"] == reports[0]["waits"] >= 3 * (2 * 10 + 7)


@pytest.mark.parametrize(
    "order, options, room",
    [
        (ORDERS[seed // 2], [*SIM, "--sim-seed", seed, "--delay-rank", seed % 2], 8)
        for seed in range(4)
    ]
    + [(order, ["--delay-rank", rank], 8) for rank, order in enumerate(ORDERS)]
    + [("before-dist", [*SIM, "--graph"], 8), ("before-dist", PATHS["nccl"], 8)]
    # With this much room, the host waits for the counts.
    + [("after-dist", PATHS["nccl"], 17000)],
    ids=str,
)
def test_any_stream_may_lag(tmp_path, order, options, room):
    """The simulator refuses any two accesses that the streams' events leave unordered."""
    rng = np.random.default_rng(1)
    arguments = [*draw_state(rng), *draw_batches(rng, 4, room)]
    options = [*options, "--entry", "train", "--lookup-order", order]
    assert_same_bits(
        execute(tmp_path, loops(room), arguments, *options), serial("train", *arguments)
    )


def run_to_error(device, state, batches):
    def work(session, rank):
        arguments = [session.put(own[rank]) for own in state + batches]
        results = [session.put(state[1][rank]), session.put(np.zeros((6, 2, BAGS, DIM), "f"))]
        error = session.error_of("train", arguments, [arguments[0], *results])
        return error, "batch" in error or session.get(arguments[0])

    return zip(*on_each_rank(loops(), device, work, lookup_order="before-dist"), strict=True)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_ranks_with_three_and_four_batches(device):
    rng = np.random.default_rng(2)
    three, four = draw_batches(rng, 3), draw_batches(rng, 4)
    batches = [[few[0], many[1]] for few, many in zip(three, four, strict=True)]
    errors, _ = run_to_error(device, draw_state(rng), batches)
    for error in errors:
        assert re.search("a batch of [45] on this rank, and of .*[45] on rank", error)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("operand, applied", [(0, 2), (1, 1)], ids=["id", "prefetched-count"])
def test_a_bad_batch_leaves_the_tables_after_a_whole_earlier_one(device, operand, applied):
    rng = np.random.default_rng(3)
    state, batches = draw_state(rng), draw_batches(rng, 4)
    expected = serial("train", *state, *([own[: applied + 1] for own in b] for b in batches))[0]
    batches[operand][1][2].flat[0] = -1
    errors, tables = run_to_error(device, state, batches)
    assert all(("table 't' has an id", "table 'ids' has a negative")[operand] in e for e in errors)
    assert_same_bits([tables], [expected])


@pytest.mark.parametrize("path", PATHS)
def test_a_missing_rank_is_not_taken_for_bad_input(tmp_path, path):
    """On a GPU the lookups go on, with whatever the exchange that gave up has left."""
    rng = np.random.default_rng(4)
    program, inputs = tmp_path / "program.mlir", tmp_path / "inputs"
    program.write_text(loops())
    save_file(keyed([*draw_state(rng), *draw_batches(rng, 1)]), inputs)
    missing = ["--skip-rank", 1, "--timeout-ms", 200]
    done = run(program, "--entry", "train", "--inputs", inputs, *missing, *PATHS[path])
    assert done.returncode == 1
    assert re.search(r"error: rank 0: all_to_all_v at \S+ timed out .* rank 1", done.stderr)


def test_a_pipelined_trip_takes_three_exchanges_and_a_vote():
    manifest = manifest_of(dlrm.write_program(dlrm.Model()))
    ops = [
        (schedule["name"], len(step["tables"]), "async" in op)
        for op in manifest["ops"]
        for schedule in [manifest["schedules"][op["schedule"]]]
        for step in schedule["alternatives"][0]["steps"]
        if "tables" in step
    ]
    first, steady, _ = (i for i, op in enumerate(ops) if op[0] == "embedding_lookup")
    assert ops[first:steady] == [
        ("embedding_lookup", 14, True),
        ("all_to_all_v", 14, True),
        ("all_to_all_v", 14, True),
        # The gradients travel beside the rest of the backward pass.
        ("all_to_all_v", 14, True),
        ("embedding_index", 14, False),
        ("all_to_all_v", 0, False),
        ("embedding_update", 14, False),
    ]


def train_in_pytorch(model, data):
    """One process, with whole tables and all ranks' samples."""
    import torch

    poolings = {t: place.pooling for place in model.places for t in place.tables}
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(torch.tensor(rows), freeze=False, mode=poolings[t])
        for t, rows in enumerate(data.tables)
    ]
    weights = [torch.tensor(weight, requires_grad=True) for weight in data.weights]
    optimizer = torch.optim.SGD([*weights, *(bag.weight for bag in bags)], lr=model.rate)
    bottom, dense, sparse, top = weights
    losses = []
    for step in range(model.steps):
        rows = []
        for bag, ids, lengths in zip(bags, data.ids[:, step], data.lengths[:, step], strict=True):
            used = ids[np.arange(dlrm.LONGEST_BAG) < lengths[..., None]]
            rows.append(bag(torch.tensor(used), torch.tensor(lengths.cumsum() - lengths.ravel())))
        low = torch.relu(torch.tensor(data.features[step]).flatten(0, 1) @ bottom)
        crossed = torch.cat([row * (low + 1) for row in rows], dim=1)
        logits = torch.relu(low @ dense + crossed @ sparse[: crossed.shape[1]]) @ top
        labels = torch.tensor(data.labels[step]).flatten(0, 1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, [bag.weight.detach().numpy() for bag in bags], weights


def test_the_dlrm_matches_pytorch():
    for model, options in [
        (dlrm.Model(), ["--lookup-order", "after-dist"]),
        (dlrm.Model(ranks=5, batch=8), []),
        (dlrm.Model(batch=4, dim=4, hidden=8, largest_table=200), SIM),
    ]:
        data = dlrm.make_data(model)
        results = dlrm.train(model, data, options)
        losses, tables, weights = train_in_pytorch(model, data)
        np.testing.assert_allclose(sum(own[-1] for own in results), losses, rtol=1e-4)
        for rank, own in enumerate(results):
            for place, shard in zip(model.places, own, strict=False):
                if (table := place.tables[rank]) is not None:
                    rows = tables[table][rank * place.rows * place.is_row_wise :][: place.rows]
                    np.testing.assert_allclose(shard[: len(rows)], rows, atol=2e-5)
            for actual, weight in zip(own[len(model.places) :], weights, strict=False):
                np.testing.assert_allclose(actual, weight.detach(), atol=2e-5)
        if model == dlrm.Model():
            assert np.mean(losses[-3:]) < 0.85 * np.mean(losses[:3])
