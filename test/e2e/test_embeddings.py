"""Lookups and updates against NumPy, bit for bit, and bad input to all table ops."""

from dataclasses import dataclass

import numpy as np
import pytest
from e2e_support import execute, function, keyed, manifest_of, normal, one_group, tensor
from e2e_tables import (
    PATHS,
    Counted,
    assert_same_bits,
    descend,
    draw_exchanges,
    exchanges,
    on_each_rank,
    pool,
    share_out,
)
from runtime_support import DTYPES, run
from safetensors.numpy import save_file

DEVICES = ["cpu", "sim"]
RATE = np.array(0.3, np.float32)


@dataclass
class Table:
    pooling: str
    # Of each rank's tensor.
    room: int
    dim: int
    bags: int
    ids: int
    dtype: str = "f32"
    index_type: str = "i32"
    # A number for row-wise sharding, and a list for table-wise.
    rows: object = None

    def attribute(self, number):
        if isinstance(self.rows, list):
            tables = (f'"t{number}_{rank}" {rows}' for rank, rows in enumerate(self.rows))
            return f"<{self.pooling} table_wise {', '.join(tables)}>"
        if self.rows is None:
            return f'<{self.pooling} "t{number}">'
        return f'<{self.pooling} row_wise "t{number}" {self.rows}>'

    def types(self):
        return [
            tensor(self.dtype, self.room, self.dim),
            tensor(self.index_type, self.ids),
            tensor(self.index_type, self.bags),
            tensor(self.dtype, self.bags, self.dim),
        ]

    def first_row(self, rank):
        return rank * self.room if isinstance(self.rows, int) else 0

    def draw(self, rng, rank, used=None):
        """The unused ids are wild, and the used ones skewed."""
        rows = self.rows[rank] if isinstance(self.rows, list) else self.rows or self.room
        if used is None:
            used = self.ids * 3 // 4 if rows and self.bags else 0
        ids = np.full(self.ids, -7)
        ids[:used] = rng.zipf(1.2, used) % max(rows, 1)
        lengths = share_out(rng, used, self.bags) if self.bags else np.zeros(0)
        return [
            normal(rng, self.dtype, self.room, self.dim),
            ids.astype(DTYPES[self.index_type]),
            lengths.astype(DTYPES[self.index_type]),
            normal(rng, self.dtype, self.bags, self.dim),
        ]


def program(tables, ranks, updates=True):
    """Returns the pooled rows of each table, and then each table after its update."""
    count = len(tables)
    names = [[f"{role}{i}" for role in ("table", "ids", "lengths", "slope")] for i in range(count)]
    kinds = [table.types() for table in tables]

    def op(name, operands, result, rate=""):
        entries = ", ".join(
            f"({', '.join('%' + n for n in names[i][:operands])}) {tables[i].attribute(i)}"
            for i in range(count)
        )
        inputs = [kind for own in kinds for kind in own[:operands]] + [tensor("f32")] * bool(rate)
        return (
            f"%{name}:{count} = commfuse.embedding_{name} [{entries}] {rate}"
            f" over {one_group(ranks)}"
            f" : ({', '.join(inputs)}) -> ({', '.join(own[result] for own in kinds)})\n"
        )

    arguments = dict(zip(sum(names, []), sum(kinds, []), strict=True)) | {"rate": tensor("f32")}
    results = {f"lookup#{i}": own[3] for i, own in enumerate(kinds)}
    if updates:
        results |= {f"update#{i}": own[0] for i, own in enumerate(kinds)}
    body = op("lookup", 3, 3) + op("update", 4, 0, "rate %rate") * updates
    return function(arguments, body, results)


def flatten(drawn):
    """From lists by table, rank and operand, to arguments by rank."""
    ranks = len(drawn[0])
    return [list(own) for table in drawn for own in zip(*table, strict=True)] + [[RATE] * ranks]


def check(directory, tables, drawn, *options):
    pooled, updated = [], []
    for number, (table, by_rank) in enumerate(zip(tables, drawn, strict=True)):
        pooled.append([])
        updated.append([])
        for rank, (rows, ids, lengths, slope) in enumerate(by_rank):
            first = table.first_row(rank)
            pooled[-1].append(pool(rows, ids, lengths, table.pooling, first))
            updated[-1].append(
                descend(rows, ids, lengths, slope, RATE, table.pooling, first, number)
            )
    actual = execute(directory, program(tables, len(drawn[0])), flatten(drawn), *options)
    assert_same_bits(actual, pooled + updated)
    return actual


def draw(tables, ranks, seed=0):
    rng = np.random.default_rng(seed)
    return [[table.draw(rng, rank) for rank in range(ranks)] for table in tables]


@pytest.mark.parametrize("path", PATHS)
def test_tables_of_every_kind_in_one_launch(tmp_path, path):
    tables = [
        Table("sum", 50, 8, 700, 1200),
        Table("mean", 20, 3, 9, 40, "bf16", "i64", rows=35),
        Table("mean", 30, 200, 5, 90, "f16", rows=[30, 0]),
        Table("sum", 3, 1, 1, 100, rows=[2, 3]),
        Table("sum", 4, 8, 0, 0),
        Table("mean", 0, 8, 3, 0),
    ]
    check(tmp_path, tables, draw(tables, 2), *PATHS[path])


@pytest.mark.parametrize("device", DEVICES)
def test_more_tables_than_a_kernel_has_parameters(tmp_path, device):
    tables = [Table("sum", 3 + i % 4, 4, 2, 6) for i in range(161)]
    check(tmp_path, tables, draw(tables, 1), "--device", device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_frequent_id_sums_its_gradient_in_one_order(tmp_path, device):
    """In f32, any other order shows."""
    tables = [Table("mean", 40, 2, 300, 6500, dtype) for dtype in ("f16", "f32")]
    drawn = draw(tables, 1)
    for ((_, ids, _, _),) in drawn:
        ids[:4800][np.arange(4800) % 7 != 0] = 5
    check(tmp_path, tables, drawn, "--device", device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mean_over_two_shards_divides_by_the_whole_bag(tmp_path, device):
    tables = [Table(p, 4, dim, 2, 5, rows=7) for p, dim in [("sum", 8), ("mean", 16), ("sum", 8)]]
    drawn = draw(tables, 2)
    for own in sum(drawn, []):
        own[1:3] = np.array([0, 6, 5, 4, 99], np.int32), np.array([3, 1], np.int32)
    actual = check(tmp_path, tables, drawn, "--device", device)
    for table, (first, second), partial in zip(tables, drawn, actual, strict=False):
        whole = np.concatenate([first[0], second[0]])
        expected = [getattr(whole[bag], table.pooling)(axis=0) for bag in ([0, 6, 5], [4])]
        np.testing.assert_allclose(sum(partial), expected, atol=1e-6)


@pytest.mark.parametrize("path", PATHS)
def test_batches_without_samples_or_without_ids(tmp_path, path):
    """Ranks have batches of (4, 0) and (0, 0) samples, and then of 4 whose bags are empty."""
    ids, lengths, pooled = tensor("i64", 16), tensor("i32", 8), tensor("bf16", 8, 8)
    counts, table = tensor("i32", 2), tensor("bf16", 5, 8)
    own_ids, own_lengths = tensor("i64", 8), tensor("i32", 4)
    text = function(
        {"table": table, "ids": own_ids, "used": tensor("i32", 1)}
        | {"lengths": own_lengths, "samples": tensor("i32", 1)},
        f"""
        %all_ids:2 = commfuse.all_to_all_v [(%ids, %used) <padded>] over [[0, 1]]
            : ({own_ids}, tensor<1xi32>) -> ({ids}, {counts})
        %all:2 = commfuse.all_to_all_v [(%lengths, %samples) <padded>] over [[0, 1]]
            : ({own_lengths}, tensor<1xi32>) -> ({lengths}, {counts})
        %pooled = commfuse.embedding_lookup [(%table, %all_ids#0, %all#0) <mean>] over [[0, 1]]
            : ({table}, {ids}, {lengths}) -> {pooled}
        %back:2 = commfuse.all_to_all_v [(%pooled, %all#1) <padded>] over [[0, 1]]
            : ({pooled}, {counts}) -> ({pooled}, {counts})""",
        {"back#0": pooled, "back#1": counts, "all_ids#0": ids},
    )
    rng = np.random.default_rng(4)
    tables = [normal(rng, "bf16", 5, 8) for _ in range(2)]
    some_ids, nothing = rng.integers(0, 5, 8), np.zeros((8, 8), DTYPES["bf16"])
    for samples, bags in [((4, 0), [2, 0, 3, 1]), ((0, 0), [2, 0, 3, 1]), ((4, 4), [0] * 4)]:
        bags = np.array(bags, np.int32)
        used = [np.array([bags[:n].sum()], np.int32) for n in samples]
        sizes = [np.array([n], np.int32) for n in samples]
        arguments = [tables, [some_ids] * 2, used, [bags] * 2, sizes]
        both = np.concatenate([pool(table, some_ids, bags, "mean") for table in tables])
        gathered = np.zeros(16, np.int64)
        gathered[: used[0][0]] = some_ids[: used[0][0]]
        expected = [
            [both if n else nothing for n in samples],
            [np.array([n, n], np.int32) for n in samples],
            [gathered] * 2,
        ]
        assert_same_bits(execute(tmp_path, text, arguments, *PATHS[path]), expected)


SHARDED = [Table("sum", 6, 4, 3, 8, rows=11), Table("mean", 9, 4, 3, 8, rows=[9, 5])]


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_works_in_place(device):
    text, drawn = program(SHARDED, 2), draw(SHARDED, 2)
    results = manifest_of(text)["functions"][0]["results"]
    assert [result.get("updates") for result in results] == [None, None, 0, 4]
    assert manifest_of(text)["functions"][0]["scratch_bytes"] == 256

    def work(session, rank):
        arguments = [session.put(own[rank]) for own in flatten(drawn)]
        pooled = [session.put(own[rank][3]) for own in drawn]
        for _ in range(2):
            session.call("main", arguments, [*pooled, arguments[0], arguments[4]])
        return session.get(arguments[0])

    for rank, actual in enumerate(on_each_rank(text, device, work)):
        rows, *rest = drawn[0][rank]
        for _ in range(2):
            rows = descend(rows, *rest, RATE, "sum", 6 * rank)
        assert_same_bits([[actual]], [[rows]])


def test_a_table_keeps_its_old_rows_while_they_are_needed(tmp_path):
    table, drawn = Table("sum", 6, 4, 3, 8), draw([Table("sum", 6, 4, 3, 8)], 1)
    kinds = table.types()
    text = program([table], 1).replace(
        f"({kinds[3]}, {kinds[0]}) {{", f"({kinds[0]}, {kinds[0]}) {{"
    )
    text = text.replace(f"%lookup#0, %update#0 : {kinds[3]}", f"%table0, %update#0 : {kinds[0]}")
    rows, *rest = drawn[0][0]
    expected = [[rows], [descend(rows, *rest, RATE, "sum")]]
    assert_same_bits(execute(tmp_path, text, flatten(drawn)), expected)


BAD_BAGS = {
    "id-too-large": (1, 1, 0, 5, "'t1_1' has an id outside its 5 rows on rank 1"),
    "id-negative": (0, 1, 2, -1, "'t0' has an id outside its 11 rows on rank 1"),
    "id-in-the-padding": (0, 1, 5, 11, "'t0' has an id outside its 11 rows on rank 1"),
    "length-negative": (1, 2, 2, -1, "'t1_1' has a bag of negative length on rank 1"),
    "too-long": (0, 2, 0, 2**31 - 1, "'t0' has lengths that add up to more than its 8 ids"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("updates", [True, False], ids=["update", "lookup"])
@pytest.mark.parametrize("case", BAD_BAGS)
def test_bad_bags_stop_all_ranks_and_change_no_table(device, updates, case):
    table, operand, place, value, message = BAD_BAGS[case]
    drawn = draw(SHARDED, 2)
    drawn[table][1][operand][place] = value

    def work(session, rank):
        arguments = [session.put(own[rank]) for own in flatten(drawn)]
        tables = [arguments[0], arguments[4]]
        pooled = [session.put(own[rank][3]) for own in drawn]
        assert message in session.error_of("main", arguments, pooled + tables * updates)
        assert_same_bits([map(session.get, tables)], [[own[rank][0] for own in drawn]])

    on_each_rank(program(SHARDED, 2, updates), device, work)


BAD_COUNTS = {
    "negative": ([-1, 5], "has a negative count on rank 1"),
    "too-few": ([1, 2], "has counts that do not add up to its 4 rows on rank 1"),
    "overflowing": ([2**63 - 1] * 2, "has counts that do not add up to its 4 rows on rank 1"),
    "beyond-32-bits": ([2**32 + 2, 2], "has counts that do not add up to its 4 rows on rank 1"),
    "beyond-capacity": ([0, 4], "would receive more than its capacity of 5 rows on rank 3"),
}


def spoil_counts(case, width):
    """Only the group of ranks 1 and 3 meets the bad counts."""
    groups = [[0, 2], [1, 3]]
    good = Counted("f32", 4, (width,), 8, (2,))
    tables = [good, Counted("f32", 4, (width,), 5, (2,), "exact", "i64")]
    rng = np.random.default_rng(5)
    arguments, _ = draw_exchanges(rng, [good, good], groups)
    arguments[3] = [np.array([2, 2]), np.array(BAD_COUNTS[case][0])] + [np.array([2, 2])] * 2
    return exchanges(tables, groups), arguments


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", BAD_COUNTS)
def test_bad_counts_stop_all_ranks(device, case):
    text, arguments = spoil_counts(case, 2)

    def work(session, rank):
        shapes = [((8, 2), np.float32), (2, np.int32), ((5, 2), np.float32), (2, np.int64)]
        results = [session.put(np.ones(*shape)) for shape in shapes]
        inputs = [session.put(own[rank]) for own in arguments]
        assert f"table 'table1' {BAD_COUNTS[case][1]}" in session.error_of("main", inputs, results)

    on_each_rank(text, device, work, group="all")


@pytest.mark.parametrize("case, width", [("negative", 2), ("beyond-capacity", 4096)])
def test_bad_counts_over_nccl(tmp_path, case, width):
    text, arguments = spoil_counts(case, width)
    (tmp_path / "program.mlir").write_text(text)
    save_file(keyed(arguments), tmp_path / "inputs")
    done = run(tmp_path / "program.mlir", "--inputs", tmp_path / "inputs", *PATHS["nccl"])
    assert done.returncode == 1
    assert f"table 'table1' {BAD_COUNTS[case][1]}" in done.stderr
