#!/usr/bin/env python3
"""Trains a small DLRM: 26 tables of unequal size, skewed ids, and two MLPs.

Writes the training loop as MLIR, makes up clicks, runs all steps in one call of
commfuse-run, and prints the loss. Options that it does not know go to commfuse-run.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

BUILD = Path(__file__).resolve().parents[1] / os.environ.get("COMMFUSE_BUILD_DIR", "build")
TABLES, ROW_WISE, FEATURES, LONGEST_BAG = 26, 2, 16, 4

Array = NDArray[Any]


def tensor(dtype: str, *shape: int | str) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>"


@dataclass
class Place:
    """A tensor of each rank: its shard of one table, or a table of its own."""

    # The table that each rank holds rows of, if any.
    tables: list[int | None]
    rows: int
    is_row_wise: bool
    pooling: str


@dataclass
class Model:
    ranks: int = 2
    # Of each rank.
    batch: int = 64
    steps: int = 20
    dim: int = 16
    hidden: int = 32
    largest_table: int = 20_000
    rate: float = 0.5

    def __post_init__(self) -> None:
        self.rows = [round(n) for n in np.geomspace(self.largest_table, 3, TABLES)]
        # The largest tables are cut by rows. The others are dealt out whole.
        self.places = [
            Place([table] * self.ranks, -(-self.rows[table] // self.ranks), True, pooling)
            for table, pooling in zip(range(ROW_WISE), itertools.cycle(["mean", "sum"]))
        ]
        for first in range(ROW_WISE, TABLES, self.ranks):
            tables = [t if t < TABLES else None for t in range(first, first + self.ranks)]
            pooling = "mean" if len(self.places) % 3 == 0 else "sum"
            self.places.append(Place(tables, self.rows[first], False, pooling))
        # The top MLP sees the bottom one's result, and its products with each table's.
        self.slots = ROW_WISE + (len(self.places) - ROW_WISE) * self.ranks
        self.weights = {
            "bottom": (FEATURES, self.dim),
            "dense": (self.dim, self.hidden),
            "sparse": (self.slots * self.dim, self.hidden),
            "top": (self.hidden, 1),
        }

    def senders(self, place: Place) -> int:
        """The bags that a sample has for a place. All shards of a table get the same."""
        return 1 if place.is_row_wise else self.ranks


class Writer:
    """Writes ops, and keeps their results' types."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.types: dict[str, tuple[str, tuple[Any, ...]]] = {}

    def new(self, dtype: str, *shape: int | str) -> str:
        name = f"%v{len(self.types)}"
        self.types[name] = (dtype, shape)
        return name

    def shape(self, value: str) -> tuple[Any, ...]:
        return self.types[value][1]

    def type(self, *values: str) -> str:
        return ", ".join(tensor(self.types[v][0], *self.types[v][1]) for v in values)

    def op(self, text: str, operands: list[str], results: list[str]) -> list[str]:
        types = f"({self.type(*operands)}) -> ({self.type(*results)})"
        self.lines.append(f"{', '.join(results)} = {text} : {types}")
        return results

    def at_step(self, value: str) -> str:
        dtype, (_, *shape) = self.types[value]
        part = self.new(dtype, *shape)
        self.lines.append(
            f"{part} = tensor.extract_slice {value}[%step{', 0' * len(shape)}] {[1, *shape]}"
            f" {[1] * (len(shape) + 1)} : {self.type(value)} to {self.type(part)}"
        )
        return part

    def generic(self, formula: str, body: str, *inputs: str, **sizes: int) -> str:
        """As einsum, with `body` for the product. It reads %a, %b and so on, and sets %r."""
        sources, target = formula.split("->")
        for letters, value in zip(sources.split(","), inputs, strict=True):
            sizes |= dict(zip(letters, self.shape(value), strict=True))
        maps = ", ".join(
            f"affine_map<({', '.join(sizes)}) -> ({', '.join(letters)})>"
            for letters in [*sources.split(","), target]
        )
        kinds = ", ".join('"parallel"' if s in target else '"reduction"' for s in sizes)
        start, result = (self.new("f32", *(sizes[s] for s in target)) for _ in range(2))
        if len(target) < len(sizes):
            self.lines.append(f"{start} = arith.constant dense<0.0> : {self.type(start)}")
            body += "\n%s = arith.addf %old, %r : f32\nlinalg.yield %s : f32"
        else:
            self.lines.append(f"{start} = tensor.empty() : {self.type(start)}")
            body += "\nlinalg.yield %r : f32"
        arguments = "".join(f"%{name}: f32, " for name in "abcd"[: len(inputs)])
        self.lines.append(
            f"{result} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
            f" ins({', '.join(inputs)} : {self.type(*inputs)}) outs({start} : {self.type(start)})"
            f" {{\n^bb0({arguments}%old: f32):\n{body}\n}} -> {self.type(result)}"
        )
        return result

    def product(self, formula: str, left: str, right: str) -> str:
        return self.generic(formula, "%r = arith.mulf %a, %b : f32", left, right)

    def reshape(self, value: str, dims: list[list[int]], *shape: int) -> str:
        result = self.new("f32", *shape)
        if len(shape) < len(self.shape(value)):
            text = f"tensor.collapse_shape {value} {dims}"
        else:
            text = f"tensor.expand_shape {value} {dims} output_shape {list(shape)}"
        self.lines.append(f"{result} = {text} : {self.type(value)} into {self.type(result)}")
        return result


COPY = "%r = arith.mulf %a, %one : f32"
ADD = "%r = arith.addf %a, %b : f32"
RELU = "%r = arith.maximumf %a, %zero : f32"
# The gradient `a`, where the activation `b` has let it through.
GATE = "%on = arith.cmpf ogt, %b, %zero : f32\n%r = arith.select %on, %a, %zero : f32"
# Of the logit `a` and the label `b`: log(1 + exp(a)) - a * b, and its slope.
LOSS = """%e = math.exp %a : f32
%soft = math.log1p %e : f32
%hit = arith.mulf %a, %b : f32
%loss = arith.subf %soft, %hit : f32
%r = arith.mulf %loss, %share : f32"""
SLOPE = """%n = arith.negf %a : f32
%e = math.exp %n : f32
%d = arith.addf %one, %e : f32
%p = arith.divf %one, %d : f32
%miss = arith.subf %p, %b : f32
%r = arith.mulf %miss, %share : f32"""
SGD = "%change = arith.mulf %b, %c : f32\n%r = arith.subf %a, %change : f32"


class Step(Writer):
    """One step of training, with an exchange for each place. The compiler groups them."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.over = f"over [{list(range(model.ranks))}]"

    def sharding(self, place: Place) -> str:
        names = [
            '"none" 0' if table is None else f'"t{table}" {self.model.rows[table]}'
            for table in place.tables
        ]
        if place.is_row_wise:
            return f"<{place.pooling} row_wise {names[0]}>"
        return f"<{place.pooling} table_wise {', '.join(names)}>"

    def distribute(self, number: int, ids: str, lengths: str) -> list[str]:
        """Sends each bag to the ranks that hold rows of its table."""
        ranks, batch = self.model.ranks, self.model.batch
        results = [self.new("i32", ranks * batch * LONGEST_BAG), self.new("i32", ranks, batch)]
        table = f'[({ids}, {lengths}) <padded "ids{number}">]'
        return self.op(f"commfuse.all_to_all_v {table} {self.over}", [ids, lengths], results)

    def exchange(self, value: str) -> str:
        result = self.new("f32", *self.shape(value))
        self.lines.append(
            f"{result} = commfuse.all_to_all {value} split 0 concat 0 {self.over}"
            f" : {self.type(value)} -> {self.type(result)}"
        )
        return result

    def all_reduce(self, value: str) -> str:
        result = self.new("f32", *self.shape(value))
        self.lines.append(
            f"{result} = commfuse.all_reduce sum {value} {self.over} : {self.type(value)}"
        )
        return result

    def on_tables(
        self, name: str, entries: list[list[str]], results: list[str], *rate: str
    ) -> None:
        tables = ", ".join(
            f"({', '.join(entry)}) {self.sharding(place)}"
            for entry, place in zip(entries, self.model.places, strict=True)
        )
        operands = [*itertools.chain(*entries), *rate]
        suffix = "".join(f" rate {value}" for value in rate)
        self.op(f"commfuse.{name} [{tables}]{suffix} {self.over}", operands, results)

    def join(self, pooled: list[str]) -> str:
        """All tables' pooled rows for this rank's samples. Shards add up."""
        model = self.model
        parts = [
            self.reshape(
                self.generic("wbd->bd", COPY, value), [[0, 1], [2]], 1, model.batch, model.dim
            )
            if place.is_row_wise
            else value
            for place, value in zip(model.places, map(self.exchange, pooled), strict=True)
        ]
        joined = self.new("f32", model.slots, model.batch, model.dim)
        return self.op(f"tensor.concat dim(0) {', '.join(parts)}", parts, [joined])[0]

    def scatter(self, gradient: str) -> list[str]:
        """The reverse of `join`."""
        model, first, parts = self.model, 0, []
        for place in model.places:
            shape = [model.senders(place), model.batch, model.dim]
            part = self.new("f32", *shape[place.is_row_wise :])
            self.lines.append(
                f"{part} = tensor.extract_slice {gradient}[{first}, 0, 0] {shape} [1, 1, 1]"
                f" : {self.type(gradient)} to {self.type(part)}"
            )
            if place.is_row_wise:
                part = self.generic("bd->wbd", COPY, part, w=model.ranks)
            parts.append(self.exchange(part))
            first += shape[0]
        return parts

    def dense(
        self, weights: list[str], features: str, labels: str, rows: str
    ) -> tuple[str, str, list[str]]:
        """Returns this rank's share of the loss, and the gradients of `rows` and `weights`."""
        bottom, dense, sparse, top = weights
        model = self.model
        low = self.generic("bd->bd", RELU, self.product("bf,fd->bd", features, bottom))
        crossed = self.generic(
            "tbd,bd->btd", "%m = arith.mulf %a, %b : f32\n%r = arith.addf %m, %a : f32", rows, low
        )
        flat = self.reshape(crossed, [[0], [1, 2]], model.batch, model.slots * model.dim)
        sums = self.product("bd,dh->bh", low, dense), self.product("bk,kh->bh", flat, sparse)
        high = self.generic("bh->bh", RELU, self.generic("bh,bh->bh", ADD, *sums))
        logits = self.product("bh,ho->bo", high, top)
        loss = self.generic("bo,bo->o", LOSS, logits, labels)

        d_logits = self.generic("bo,bo->bo", SLOPE, logits, labels)
        d_high = self.generic("bh,bh->bh", GATE, self.product("bo,ho->bh", d_logits, top), high)
        d_flat = self.product("bh,kh->bk", d_high, sparse)
        d_crossed = self.reshape(d_flat, [[0], [1, 2]], model.batch, model.slots, model.dim)
        d_rows = self.generic(
            "btd,bd->tbd",
            "%m = arith.mulf %a, %b : f32\n%r = arith.addf %m, %a : f32",
            d_crossed,
            low,
        )
        paths = (
            self.product("bh,dh->bd", d_high, dense),
            self.product("btd,tbd->bd", d_crossed, rows),
        )
        d_low = self.generic("bd,bd->bd", GATE, self.generic("bd,bd->bd", ADD, *paths), low)
        pairs = [(features, d_low), (low, d_high), (flat, d_high), (high, d_logits)]
        return loss, d_rows, [self.product("bi,bo->io", *pair) for pair in pairs]


def write_program(model: Model) -> str:
    """Takes the tables, the weights, the rate and the data, in the order of `make_inputs`."""
    step, steps, batch = Step(model), model.steps, model.batch
    count = len(model.places)
    shapes = [*((place.rows, model.dim) for place in model.places), *model.weights.values()]
    first, state, last = ([step.new("f32", *shape) for shape in shapes] for _ in range(3))
    tables, weights = state[:count], state[count:]
    rate = step.new("f32")
    features, labels = step.new("f32", steps, batch, FEATURES), step.new("f32", steps, batch, 1)
    bags = [
        (step.new("i32", steps, n * batch * LONGEST_BAG), step.new("i32", steps, n, batch))
        for n in map(model.senders, model.places)
    ]
    no_losses, losses, more_losses, all_losses = (step.new("f32", steps) for _ in range(4))

    entries = [
        [table, *step.distribute(number, *map(step.at_step, bags[number]))]
        for number, table in enumerate(tables)
    ]
    pooled = [step.new("f32", model.ranks, batch, model.dim) for _ in tables]
    step.on_tables("embedding_lookup", entries, pooled)
    loss, d_rows, slopes = step.dense(
        weights, step.at_step(features), step.at_step(labels), step.join(pooled)
    )
    for entry, gradient in zip(entries, step.scatter(d_rows), strict=True):
        entry.append(gradient)
    updated = [step.new("f32", *step.shape(table)) for table in tables]
    step.on_tables("embedding_update", entries, updated, rate)
    for weight, slope in zip(weights, slopes, strict=True):
        updated.append(step.generic("io,io,->io", SGD, weight, step.all_reduce(slope), rate))
    step.lines.append(
        f"{more_losses} = tensor.insert_slice {loss} into {losses}[%step] [1] [1]"
        f" : {step.type(loss)} into {step.type(losses)}"
    )

    arguments = [*first, rate, features, labels, *itertools.chain(*bags)]
    carried = zip([*state, losses], [*first, no_losses], strict=True)
    types = step.type(*state, losses)
    body = "\n".join(step.lines)
    return f"""
func.func @train({", ".join(f"{name}: {step.type(name)}" for name in arguments)}) -> ({types}) {{
%zero = arith.constant 0.0 : f32
%one = arith.constant 1.0 : f32
%share = arith.constant {1 / (model.ranks * batch):e} : f32
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%steps = arith.constant {steps} : index
{no_losses} = tensor.empty() : {step.type(losses)}
{", ".join([*last, all_losses])} = scf.for %step = %c0 to %steps step %c1
    iter_args({", ".join(f"{name} = {start}" for name, start in carried)}) -> ({types}) {{
{body}
scf.yield {", ".join([*updated, more_losses])} : {types}
}}
return {", ".join([*last, all_losses])} : {types}
}}
"""


@dataclass
class Data:
    """The model and its batches as one process would hold them."""

    tables: list[Array]
    weights: list[Array]
    # By step, rank and sample. `lengths` and `ids` are by table first, and bags are padded.
    features: Array
    labels: Array
    lengths: Array
    ids: Array


def make_data(model: Model, seed: int = 0) -> Data:
    """Ids follow Zipf's law, and each has a hidden pull on the label."""
    rng = np.random.default_rng(seed)
    samples = (model.steps, model.ranks, model.batch)

    def normal(scale: float, *shape: int) -> Array:
        return (scale * rng.standard_normal(shape)).astype(np.float32)

    lengths = rng.integers(0, LONGEST_BAG + 1, (TABLES, *samples))
    ids = np.stack([(rng.zipf(1.3, (*samples, LONGEST_BAG)) - 1) % rows for rows in model.rows])
    features = normal(1, *samples, FEATURES)
    used = np.arange(LONGEST_BAG) < lengths[..., None]
    pulls = np.stack([normal(1, rows)[ids[table]] for table, rows in enumerate(model.rows)])
    score = (pulls * used).sum(axis=(0, -1)) + features @ normal(1, FEATURES)
    return Data(
        [normal(0.1, rows, model.dim) for rows in model.rows],
        [normal(rows**-0.5, rows, columns) for rows, columns in model.weights.values()],
        features,
        (score > np.median(score))[..., None].astype(np.float32),
        lengths,
        ids,
    )


def make_inputs(model: Model, data: Data, rank: int) -> list[Array]:
    shards, bags = [], []
    for place in model.places:
        shard = np.zeros((place.rows, model.dim), np.float32)
        if (own := place.tables[rank]) is not None:
            rows = data.tables[own][rank * place.rows * place.is_row_wise :][: place.rows]
            shard[: len(rows)] = rows
        shards.append(shard)

        senders = model.senders(place)
        ids = np.zeros((model.steps, senders * model.batch * LONGEST_BAG), np.int32)
        lengths = np.zeros((model.steps, senders, model.batch), np.int32)
        tables = [table for table in place.tables[:senders] if table is not None]
        for step in range(model.steps):
            lengths[step, : len(tables)] = own_lengths = data.lengths[tables, step, rank]
            used = data.ids[tables, step, rank][np.arange(LONGEST_BAG) < own_lengths[..., None]]
            ids[step, : len(used)] = used
        bags += [ids, lengths]
    rate = np.array(model.rate, np.float32)
    return [*shards, *data.weights, rate, data.features[:, rank], data.labels[:, rank], *bags]


def train(model: Model, data: Data, options: list[str]) -> list[list[Array]]:
    """Returns each rank's shards, weights, and share of each step's loss."""
    with tempfile.TemporaryDirectory() as directory:
        program, inputs, outputs = (Path(directory, n) for n in ("dlrm.mlir", "in", "out"))
        program.write_text(write_program(model))
        tensors = {
            f"arg{index}.{rank}": np.array(value, order="C")
            for rank in range(model.ranks)
            for index, value in enumerate(make_inputs(model, data, rank))
        }
        save_file(tensors, inputs)
        files = [f"--inputs={inputs}", f"--outputs={outputs}"]
        subprocess.run([BUILD / "bin/commfuse-run", program, *files, *options], check=True)
        results = load_file(outputs)
    count = len(results) // model.ranks
    return [[results[f"out{i}.{rank}"] for i in range(count)] for rank in range(model.ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    sizes = ["ranks", "batch", "steps", "dim", "hidden", "largest_table"]
    for name in sizes:
        parser.add_argument("--" + name.replace("_", "-"), type=int, default=getattr(Model, name))
    parser.add_argument("--emit", action="store_true", help="only print the program")
    options, others = parser.parse_known_args()
    if any(getattr(options, name) < 1 for name in sizes):
        parser.error("sizes must be above 0")
    model = Model(**{name: getattr(options, name) for name in sizes})
    if options.emit:
        print(write_program(model))
        return
    try:
        results = train(model, make_data(model), others)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    for step, loss in enumerate(np.sum([own[-1] for own in results], axis=0)):
        print(f"step {step + 1:3}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
