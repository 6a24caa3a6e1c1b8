"""Programs of all_to_all_v and embedding ops, and what NumPy says that they give."""

import functools
from dataclasses import dataclass

import commfuse
import numpy as np
import pytest
from commfuse._rank import export
from commfuse._threads import run_ranks
from e2e_support import function, tensor
from runtime_support import DTYPES

SIM = ["--device", "sim"]
# Every way that tables travel.
PATHS = {
    "cpu": ["--device", "cpu"],
    "peer": SIM,
    "nccl": [*SIM, "--sim-collectives", "nccl-no-windows"],
}


def random_bits(rng, dtype, *shape):
    """NaNs of every kind among them."""
    width = np.dtype(DTYPES[dtype]).itemsize
    return (
        rng.integers(0, 256, np.prod(shape, dtype=int) * width, np.uint8)
        .view(DTYPES[dtype])
        .reshape(shape)
    )


def assert_same_bits(actual, expected):
    """Takes lists by result and rank."""
    assert len(actual) == len(expected)
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        for rank, (a, b) in enumerate(zip(got, wanted, strict=True)):
            assert (a.dtype, a.shape) == (b.dtype, b.shape), (number, rank)
            assert a.tobytes() == b.tobytes(), (number, rank, a, b)


def share_out(rng, total, *shape):
    """Counts of that shape which add up to `total`, unevenly."""
    odds = rng.dirichlet(np.full(np.prod(shape, dtype=int), 0.5))
    return rng.multinomial(total, odds).reshape(shape)


@dataclass
class Counted:
    dtype: str
    rows: int
    row: tuple
    capacity: int
    # The shape of the counts.
    counts: tuple
    counting: str = "padded"
    count_type: str = "i32"

    def types(self, members):
        return (
            [tensor(self.dtype, self.rows, *self.row), tensor(self.count_type, *self.counts)],
            [
                tensor(self.dtype, self.capacity, *self.row),
                tensor(self.count_type, members, *self.counts[1:]),
            ],
        )

    def op(self, name, groups):
        inputs, results = self.types(len(groups[0]))
        return (
            f"%y{name}_0, %y{name}_1 = commfuse.all_to_all_v"
            f' [(%x{name}_0, %x{name}_1) <{self.counting} "table{name}">] over {groups}'
            f" : ({', '.join(inputs)}) -> ({', '.join(results)})"
        )

    def draw(self, rng):
        total = self.rows if self.counting == "exact" else rng.integers(self.rows + 1)
        counts = share_out(rng, total, *self.counts).astype(DTYPES[self.count_type])
        return [random_bits(rng, self.dtype, self.rows, *self.row), counts]

    def arrive(self, sent, member):
        """`sent` has each member's operands."""
        place = member if self.counts[0] > 1 else 0
        parts = [rows[counts[:place].sum() :][: counts[place].sum()] for rows, counts in sent]
        result = np.zeros((self.capacity, *self.row), DTYPES[self.dtype])
        result[: sum(map(len, parts))] = np.concatenate(parts)
        return [result, np.stack([counts[place] for _, counts in sent])]


@dataclass
class Fixed:
    dtype: str
    shape: tuple
    split: int = 0
    concat: int = 0

    def types(self, members):
        result = list(self.shape)
        result[self.split] //= members
        result[self.concat] *= members
        return [tensor(self.dtype, *self.shape)], [tensor(self.dtype, *result)]

    def op(self, name, groups):
        (source,), (result,) = self.types(len(groups[0]))
        return (
            f"%y{name}_0 = commfuse.all_to_all %x{name}_0 split {self.split} concat {self.concat}"
            f" over {groups} : {source} -> {result}"
        )

    def draw(self, rng):
        return [random_bits(rng, self.dtype, *self.shape)]

    def arrive(self, sent, member):
        parts = [np.split(x, len(sent), self.split)[member] for (x,) in sent]
        return [np.concatenate(parts, self.concat)]


def exchanges(tables, groups):
    """An op for each table."""
    arguments, results = {}, {}
    for name, table in enumerate(tables):
        inputs, outputs = table.types(len(groups[0]))
        arguments |= {f"x{name}_{i}": kind for i, kind in enumerate(inputs)}
        results |= {f"y{name}_{i}": kind for i, kind in enumerate(outputs)}
    body = "\n".join(table.op(name, groups) for name, table in enumerate(tables))
    return function(arguments, body, results)


def draw_exchanges(rng, tables, groups):
    """Returns the arguments and the results, each by rank."""
    arguments, results = [], []
    ranks = range(len(groups) * len(groups[0]))
    for table in tables:
        sent = [table.draw(rng) for _ in ranks]
        arrived = {
            rank: table.arrive([sent[other] for other in group], member)
            for group in groups
            for member, rank in enumerate(group)
        }
        arguments += map(list, zip(*sent, strict=True))
        results += map(list, zip(*(arrived[rank] for rank in ranks), strict=True))
    return arguments, results


def bags_of(ids, lengths):
    return np.split(ids[: lengths.sum()], np.cumsum(lengths)[:-1]) if lengths.size else []


def add_rows(terms, width):
    """In f32, 256 at a time, and then those sums."""

    def add(rows):
        return functools.reduce(np.add, rows, np.zeros(width, np.float32))

    return add(add(terms[first : first + 256]) for first in range(0, len(terms), 256))


def pool(table, ids, lengths, pooling, first=0):
    """`table` has the rows from `first` on. Sums in the order of the ids."""
    width = table.shape[1]
    pooled = np.zeros((lengths.size, width), np.float32)
    for total, bag in zip(pooled, bags_of(ids, lengths), strict=True):
        terms = [
            table[row].astype(np.float32) if 0 <= row < len(table) else 0 for row in bag - first
        ]
        total += add_rows(terms, width) / np.float32(max(len(bag), 1) if pooling == "mean" else 1)
    return pooled.astype(table.dtype).reshape(*lengths.shape, width)


def mix_in(state, value):
    def scramble(x):
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            x = (x ^ x >> shift) * factor % 2**32
        return x

    return scramble(scramble((state + 0x9E3779B9) % 2**32) ^ value)


def round_by_chance(values, dtype, key):
    """To the neighbour further from zero, with a chance of the way to it that is gone."""
    if dtype == np.float32:
        return values
    digits, lowest = (10, -14) if dtype == np.float16 else (7, -126)
    steps = 2 ** (23 - digits)
    unit = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, lowest) - digits)
    way = np.rint(np.abs(values) / unit * steps)
    chances = [mix_in(key, column) % steps for column in range(len(values))]
    return np.copysign((way + chances) // steps * unit, values).astype(dtype)


def descend(table, ids, lengths, gradient, rate, pooling, first=0, number=0, earlier=0):
    """For the program's table of that number, which has had `earlier` updates."""
    table, terms = table.copy(), {}
    slopes = gradient.reshape(-1, table.shape[1]).astype(np.float32)
    for slope, bag in zip(slopes, bags_of(ids, lengths), strict=True):
        weight = 1 / np.float32(max(len(bag), 1) if pooling == "mean" else 1)
        for row in bag[(first <= bag) & (bag < first + len(table))]:
            terms.setdefault(int(row), []).append(weight * slope)
    for row, own in terms.items():
        step = np.float32(rate) * add_rows(own[::-1], table.shape[1])
        values = table[row - first].astype(np.float32) - step
        key = mix_in(mix_in(number, earlier), row)
        table[row - first] = round_by_chance(values, table.dtype, key)
    return table


class Session:
    """One rank, with tensors that stay on its device from call to call."""

    def __init__(self, rank):
        self.native = rank._native
        self.arrays = {}

    def put(self, array):
        host = np.array(array, order="C")
        copy = self.native.upload(export(host))
        self.arrays[id(copy)] = (copy, host)
        return copy

    def get(self, copy):
        self.native.download(copy)
        return self.arrays[id(copy)][1].copy()

    def call(self, name, arguments, results):
        self.native.call(name, arguments, results)

    def error_of(self, name, arguments, results):
        with pytest.raises(commfuse.Error) as caught:
            self.call(name, arguments, results)
            self.native.wait()
        return str(caught.value)


def on_each_rank(text, device, work, **choices):
    """Returns what `work(session, rank)` does on each."""
    program = commfuse.compile(text, device, **choices)

    def run(index, all_gather):
        rank = program.join(index, all_gather, timeout_s=20)
        result = work(Session(rank), index)
        all_gather(b"")
        rank.close()
        return result

    return run_ranks(program.ranks, run)
