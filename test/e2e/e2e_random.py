"""Seeded random programs, each evaluated in NumPy as it is written.

All values are integers that bf16 holds exactly, in any order of summation. So whatever the
compiler fuses or reorders, there is one right answer.
"""

import math
from dataclasses import dataclass

import numpy as np
from e2e_support import DTYPES, tensor

FLOATS = ["f32", "bf16", "f16"]
CASTS = {
    "f32": {"bf16": "truncf", "f16": "truncf", "i32": "fptosi"},
    "bf16": {"f32": "extf"},
    "f16": {"f32": "extf"},
    "i32": {"f32": "sitofp", "i64": "extsi"},
    "i64": {"i32": "trunci"},
}
LARGEST_EXACT = 256
MOST_ELEMENTS = 20_000
MAX_BATCH = 3
SIZES = [0, 1, 2, 3, 5, 8, 8, 12, 16, 24, 33, 64, 72]
REDUCTIONS = {"sum": np.sum, "min": np.min, "max": np.max}


@dataclass
class Value:
    name: str
    dtype: str
    # Its first dimension is the rank.
    data: np.ndarray
    # The dimension of `shape` that varies with the batch.
    varying: int | None = None

    @property
    def shape(self):
        return self.data.shape[1:]

    @property
    def type(self):
        sizes = ("?" if dim == self.varying else size for dim, size in enumerate(self.shape))
        return tensor(self.dtype, *sizes)


class Unsuitable(Exception):
    """The values that a step drew do not fit it."""


def require(condition):
    if not condition:
        raise Unsuitable


def listed(items):
    return ", ".join(map(str, items))


def literal(dtype, number):
    return f"{number}.0" if dtype in FLOATS else str(number)


def function_of(programs, name="main"):
    """One function that does the work of all `programs`."""
    arguments = listed(p.declare(value) for p in programs for value in p.arguments)
    results = [value for program in programs for value in program.results]
    names, types = listed(r.name for r in results), listed(r.type for r in results)
    body = "\n".join(line for program in programs for line in program.lines)
    return f"func.func @{name}({arguments}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}\n"


def module_of(functions, ranks):
    return f"module attributes {{commfuse.ranks = {ranks}}} {{\n{functions}}}\n"


class RandomProgram:
    def __init__(self, seed, ranks, batch):
        """`batch` is that of the call, in case the program has dynamic sizes."""
        self.rng = np.random.default_rng(seed)
        self.seed, self.ranks, self.batch = seed, ranks, batch
        self.arguments, self.values, self.lines = [], [], []
        if self.chance(0.3):
            rows = self.pick(SIZES[1:7]) * ranks * batch
            self.argument(self.pick(FLOATS), rows, self.pick(SIZES[1:]), varying=0)
        else:
            self.argument(self.pick(FLOATS), self.size() * ranks, self.size())
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_gather_and_gemms, self.step_gemms_and_scatter]
        for _ in range(self.rng.integers(3, 10)):
            try:
                self.pick(steps)(self.recent())
            except Unsuitable:
                continue
        self.results = [value for value in self.values[:-1] if self.chance(0.2)] + self.values[-1:]

    def declare(self, x):
        if x.varying is None:
            return f"{x.name}: {x.type}"
        return f"{x.name}: {x.type} {{commfuse.max_size = {self.least(x, x.varying) * MAX_BATCH}}}"

    def inputs(self):
        return [list(value.data.astype(DTYPES[value.dtype])) for value in self.arguments]

    def least(self, x, dim):
        """The size at a batch of 1."""
        return x.shape[dim] // (self.batch if dim == x.varying else 1)

    # Drawing

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        # An empty tensor empties most of what follows, so it is kept rare.
        return self.pick(SIZES if self.chance(0.3) else SIZES[1:])

    def recent(self):
        return self.values[-1] if self.chance(0.7) else self.pick(self.values)

    def like(self, x):
        return self.pick([v for v in self.values if (v.type, v.shape) == (x.type, x.shape)])

    def dimension(self, x):
        return 0 if self.chance(0.5) else int(self.rng.integers(len(x.shape)))

    def groups(self):
        size = self.pick([n for n in range(1, self.ranks + 1) if self.ranks % n == 0][-2:])
        order = self.rng.permutation(self.ranks) if self.chance(0.4) else np.arange(self.ranks)
        return order.reshape(-1, size).tolist()

    def window(self, x):
        """A slice of `x`, as text and as an index."""
        require(0 not in x.shape)
        starts, sizes, strides = [], [], []
        for dim, size in enumerate(x.shape):
            whole = dim == x.varying
            starts.append(0 if whole else int(self.rng.integers(size)) * self.chance(0.5))
            strides.append(1 if whole else self.pick([1, 1, 1, 2, 3]))
            sizes.append(self.extent(x) if whole else len(range(starts[-1], size, strides[-1])))
        index = [slice(start, None, stride) for start, stride in zip(starts, strides, strict=True)]
        return f"{starts} [{listed(sizes)}] {strides}", (slice(None), *index)

    # Writing

    def argument(self, dtype, *shape, varying=None):
        require(varying is None or 0 not in shape)
        data = self.rng.choice([-1.0, 0.0, 0.0, 1.0], (self.ranks, *shape))
        self.arguments.append(Value(f"%a{self.seed}_{len(self.arguments)}", dtype, data, varying))
        self.values.append(self.arguments[-1])
        return self.arguments[-1]

    def write(self, text):
        name = f"%v{self.seed}_{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def emit(self, form, dtype, data, varying):
        """`form` has a {} for each mention of the result's type."""
        require(data[0].size <= MOST_ELEMENTS and (varying is None or data.size))
        result = Value("", dtype, data, varying)
        result.name = self.write(form.replace("{}", result.type))
        self.values.append(result)
        return result

    def constant(self, dtype, number):
        return self.write(f"arith.constant {literal(dtype, number)} : {dtype}")

    def extent(self, x):
        """The size of `x` that varies, if there is one."""
        if x.varying is None:
            return ""
        return self.write(f"tensor.dim {x.name}, {self.constant('index', x.varying)} : {x.type}")

    def empty(self, x, data, varying):
        """For `data`, with the element type and the varying size of `x`."""
        require(varying is None or data.size)
        kind = Value("", x.dtype, data, varying).type
        return f"{self.write(f'tensor.empty({self.extent(x)}) : {kind}')} : {kind}"

    def filled(self, number, x, data, varying):
        scalar, init = self.constant(x.dtype, number), self.empty(x, data, varying)
        kind = init.split()[-1]
        return self.write(f"linalg.fill ins({scalar} : {x.dtype}) outs({init}) -> {kind}")

    def limited(self, x, most):
        """`x`, or its signs if it holds more than `most`."""
        if np.abs(x.data).max(initial=0) <= most:
            return x
        for bound, extreme, clip in [(1, "min", np.minimum), (-1, "max", np.maximum)]:
            if x.varying is None:
                name = self.write(f"arith.constant dense<{literal(x.dtype, bound)}> : {x.type}")
            else:
                name = self.filled(bound, x, x.data, x.varying)
            form = (
                f"arith.{extreme}{'imumf' if x.dtype in FLOATS else 'si'} {x.name}, {name} : {{}}"
            )
            x = self.emit(form, x.dtype, clip(x.data, bound), x.varying)
        return x

    def among(self, groups, data, compute):
        """`compute(parts, i)` gives member i's result from the members' tensors."""
        results = {
            rank: compute(list(data[group]), place)
            for group in groups
            for place, rank in enumerate(group)
        }
        return np.array([results[rank] for rank in range(self.ranks)])

    def exchange(self, form, x, groups, compute):
        return self.emit(form, x.dtype, self.among(groups, x.data, compute), x.varying)

    def gather(self, x, dim):
        groups = self.groups()
        form = f"commfuse.all_gather {x.name} dim {dim} over {groups} : {x.type} -> {{}}"
        return self.exchange(form, x, groups, lambda parts, _: np.concatenate(parts, dim))

    def scatter(self, x, dim):
        groups, how = self.groups(), self.pick(["sum", *REDUCTIONS])
        require(self.least(x, dim) % len(groups[0]) == 0)
        x = self.limited(x, LARGEST_EXACT // self.ranks)
        form = f"commfuse.reduce_scatter {how} {x.name} dim {dim} over {groups} : {x.type} -> {{}}"

        def compute(parts, place):
            return np.split(REDUCTIONS[how](parts, 0), len(parts), dim)[place]

        return self.exchange(form, x, groups, compute)

    def shuffle(self, x, split, concat):
        """An all-to-all, after its operand."""
        groups = self.groups()
        require(self.least(x, split) % len(groups[0]) == 0)

        def compute(parts, place):
            return np.concatenate([np.split(p, len(parts), split)[place] for p in parts], concat)

        return f"split {split} concat {concat} over {groups} : {x.type} -> {{}}", groups, compute

    def multiply(self, x, n, transposed):
        require(x.dtype in FLOATS and len(x.shape) == 2 and x.varying != 1)
        x, shape = self.limited(x, 1), (n, x.shape[1]) if transposed else (x.shape[1], n)
        # As in FSDP, the weight may be gathered.
        dim = self.pick([0, 1])
        if self.chance(0.2) and shape[dim] % self.ranks == 0:
            shard = [size // self.ranks if at == dim else size for at, size in enumerate(shape)]
            weight = self.gather(self.argument(x.dtype, *shard), dim)
            require(weight.shape == shape)
        else:
            weight = self.argument(x.dtype, *shape)
        matrix = weight.data.swapaxes(1, 2) if transposed else weight.data
        require((np.abs(x.data) @ np.abs(matrix)).max(initial=0) < LARGEST_EXACT)
        product = x.data @ matrix
        if not transposed and self.chance(0.3):
            inputs = f"{x.name}, {weight.name} : {x.type}, {weight.type}"
            zeros = self.filled(0, x, product, x.varying)
            form = f"linalg.matmul ins({inputs}) outs({zeros} : {{}}) -> {{}}"
            return self.emit(form, x.dtype, product, x.varying)
        operands, text = [x, weight], f"{x.name}, {weight.name}" + " transposed" * transposed
        if self.chance(0.3):
            operands.append(self.argument(x.dtype, n))
            text += f" bias {operands[2].name}"
            product = product + operands[2].data[:, None]
        form = f"commfuse.gemm {text} : ({listed(operand.type for operand in operands)}) -> {{}}"
        return self.emit(form, x.dtype, product, x.varying)

    def add(self, x, y):
        x, y = (self.limited(term, LARGEST_EXACT // 2) for term in (x, y))
        op = "arith.addf" if x.dtype in FLOATS else "arith.addi"
        return self.emit(f"{op} {x.name}, {y.name} : {{}}", x.dtype, x.data + y.data, x.varying)

    # Steps

    def step_gather(self, x):
        self.gather(x, self.dimension(x))

    def step_scatter(self, x):
        self.scatter(x, self.dimension(x))

    def step_all_reduce(self, x):
        groups, how = self.groups(), self.pick(["sum", *REDUCTIONS])
        x = self.limited(x, LARGEST_EXACT // self.ranks)
        form = f"commfuse.all_reduce {how} {x.name} over {groups} : {{}}"
        self.exchange(form, x, groups, lambda parts, _: REDUCTIONS[how](parts, 0))

    def step_all_to_all(self, x):
        form, groups, compute = self.shuffle(x, self.dimension(x), self.dimension(x))
        self.exchange(f"commfuse.all_to_all {x.name} {form}", x, groups, compute)

    def step_loop(self, x):
        dim, trips = self.dimension(x), self.pick([0, 1, 2, 3])
        x = self.limited(x, LARGEST_EXACT // 8)
        form, groups, compute = self.shuffle(x, dim, dim)
        data = x.data
        for _ in range(trips):
            data = data + self.among(groups, data, compute)
        start, end, step = (self.constant("index", number) for number in (0, trips, 1))
        loop = f"""scf.for %i = {start} to {end} step {step} iter_args(%state = {x.name}) -> {{}} {{
          %moved = commfuse.all_to_all %state {form}
          %next = arith.add{"f" if x.dtype in FLOATS else "i"} %state, %moved : {{}}
          scf.yield %next : {{}}
        }}"""
        self.emit(loop, x.dtype, data, x.varying)

    def permute(self, operand):
        """A permute or a broadcast."""
        groups = self.groups()
        size = len(groups[0])
        sources = [-1 if self.chance(0.2) else int(place) for place in self.rng.permutation(size)]
        form = f"collective_permute {operand} from {sources}"
        if self.chance(0.3):
            sources = [self.pick(range(size))] * size
            form = f"broadcast {operand} root {sources[0]}"

        def compute(parts, place):
            return parts[sources[place]] * (sources[place] >= 0)

        return f"commfuse.{form} over {groups} : {{}}", groups, compute

    def step_permute(self, x):
        form, groups, compute = self.permute(x.name)
        self.exchange(form, x, groups, compute)

    def step_ring(self, x):
        """A loop that carries a token, within a region that has one result."""
        trips, x = self.pick([0, 1, 2, 3]), self.limited(x, LARGEST_EXACT // 8)
        form, groups, compute = self.permute("OPERAND")
        total, moved = x.data, self.among(groups, x.data, compute)
        for _ in range(trips):
            total, moved = total + moved, self.among(groups, moved, compute)

        def start(operand):
            op = form.replace("OPERAND", operand)
            return f"commfuse.start {{\n%moved = {op}\ncommfuse.yield %moved : {{}}\n}}"

        add = "arith.addf" if x.dtype in FLOATS else "arith.addi"
        middle = [f"%next = {start('%held')}", f"%total = {add} %sum, %held : {{}}"]
        first, second = middle[:: self.pick([1, -1])]
        begin, end, step = (self.constant("index", number) for number in (0, trips, 1))
        ring = f"""scf.if {self.constant("i1", 1)} -> {{}} {{
          %first = {start(x.name)}
          %ring:2 = scf.for %i = {begin} to {end} step {step}
              iter_args(%token = %first, %sum = {x.name}) -> (!commfuse.token, {{}}) {{
            %held = commfuse.wait %token : {{}}
            {first}
            {second}
            scf.yield %next, %total : !commfuse.token, {{}}
          }}
          %last = commfuse.wait %ring#0 : {{}}
          %all = {add} %ring#1, %last : {{}}
          scf.yield %all : {{}}
        }} else {{
          scf.yield {x.name} : {{}}
        }}"""
        self.emit(ring, x.dtype, total + moved, x.varying)

    def step_gemm(self, x):
        self.multiply(x, self.size(), self.chance(0.5))

    def step_gather_and_gemms(self, x):
        gathered = self.gather(self.limited(x, 1), self.dimension(x))
        for _ in range(self.rng.integers(1, 4)):
            self.step_gemm(gathered)

    def step_gemms_and_scatter(self, x):
        n, transposed = self.size(), self.chance(0.5)
        total = self.multiply(x, n, transposed)
        for _ in range(self.rng.integers(3)):
            other = self.argument(x.dtype, x.shape[0], self.size(), varying=x.varying)
            total = self.add(total, self.multiply(other, n, transposed))
        self.scatter(total, self.dimension(total))

    def step_add(self, x):
        self.add(x, self.like(x))

    def step_sum(self, x):
        dim = self.dimension(x)
        require(len(x.shape) > 1 and dim != x.varying and x.shape[dim] <= LARGEST_EXACT)
        x = self.limited(x, LARGEST_EXACT // max(x.shape[dim], 1))
        data, varying = x.data.sum(dim + 1), x.varying and x.varying - (x.varying > dim)
        op = "arith.addf" if x.dtype in FLOATS else "arith.addi"
        operands = f"ins({x.name} : {x.type}) outs({self.filled(0, x, data, varying)} : {{}})"
        self.emit(f"linalg.reduce {{{op}}} {operands} dimensions = [{dim}]", x.dtype, data, varying)

    def step_cast(self, x):
        dtype, op = self.pick([*CASTS[x.dtype].items()])
        self.emit(f"arith.{op} {x.name} : {x.type} to {{}}", dtype, x.data, x.varying)

    def step_transpose(self, x):
        order = self.rng.permutation(len(x.shape)).tolist()
        data = x.data.transpose(0, *(dim + 1 for dim in order))
        varying = None if x.varying is None else order.index(x.varying)
        operands = f"ins({x.name} : {x.type}) outs({self.empty(x, data, varying)})"
        self.emit(f"linalg.transpose {operands} permutation = {order}", x.dtype, data, varying)

    def step_reshape(self, x):
        if len(x.shape) == 3:
            at = self.pick([0, 1])
            shape = [*x.shape[:at], math.prod(x.shape[at : at + 2]), *x.shape[at + 2 :]]
            varying = x.varying and x.varying - (x.varying > at)
            form = f"tensor.collapse_shape {x.name} {[[0, 1], [2]] if at == 0 else [[0], [1, 2]]}"
        else:
            at, factor = self.dimension(x), self.pick([1, 2, 3, 4])
            require(self.least(x, at) % factor == 0)
            shape = [*x.shape[:at], factor, x.shape[at] // factor, *x.shape[at + 1 :]]
            sizes, varying = [*shape], None
            if x.varying is not None:
                varying = x.varying + (x.varying >= at)
                extent, divisor = self.extent(x), factor if x.varying == at else 1
                divisor = self.constant("index", divisor)
                sizes[varying] = self.write(f"arith.divui {extent}, {divisor} : index")
            runs = [[d, d + 1] if d == at else [d + (d > at)] for d in range(len(x.shape))]
            form = f"tensor.expand_shape {x.name} {runs} output_shape [{listed(sizes)}]"
        data = x.data.reshape(self.ranks, *shape)
        self.emit(f"{form} : {x.type} into {{}}", x.dtype, data, varying)

    def step_slice(self, x):
        where, index = self.window(x)
        form = f"tensor.extract_slice {x.name}{where} : {x.type} to {{}}"
        self.emit(form, x.dtype, x.data[index], x.varying)

    def step_insert(self, x):
        where, index = self.window(x)
        data = x.data.copy()
        part = self.argument(x.dtype, *data[index].shape[1:], varying=x.varying)
        data[index] = part.data
        form = f"tensor.insert_slice {part.name} into {x.name}{where} : {part.type} into {{}}"
        self.emit(form, x.dtype, data, x.varying)

    def step_pad(self, x):
        dims = range(len(x.shape))
        low, high = ([self.pick([0, 0, 1, 3]) * (d != x.varying) for d in dims] for _ in range(2))
        data = np.pad(x.data, [(0, 0), *zip(low, high, strict=True)], constant_values=1)
        form = f"""tensor.pad {x.name} low{low} high{high} {{
          ^bb0({listed(f"%i{dim}: index" for dim in dims)}):
          tensor.yield {self.constant(x.dtype, 1)} : {x.dtype}
        }} : {x.type} to {{}}"""
        self.emit(form, x.dtype, data, x.varying)

    def step_concat(self, x):
        dim, parts = self.dimension(x), [x, self.like(x)]
        if self.chance(0.5):
            shape = [*x.shape]
            shape[dim] = self.pick(SIZES[:5]) * (self.batch if dim == x.varying else 1)
            parts.insert(self.pick([0, 1, 2]), self.argument(x.dtype, *shape, varying=x.varying))
        names, types = listed(part.name for part in parts), listed(part.type for part in parts)
        data = np.concatenate([part.data for part in parts], dim + 1)
        self.emit(f"tensor.concat dim({dim}) {names} : ({types}) -> {{}}", x.dtype, data, x.varying)
