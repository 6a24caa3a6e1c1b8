"""The MLIR text of the bundle's programs. Sizes are those of one rank."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    dtype: str
    # If so, `rows` is only the most that a call can have.
    varies: bool = False
    name: str = ""

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * (4 if self.dtype == "f32" else 2)

    @property
    def type(self) -> str:
        return f"tensor<{'?' if self.varies else self.rows}x{self.columns}x{self.dtype}>"


@dataclass(frozen=True)
class Weight:
    columns: int
    transposed: bool = False
    bias: bool = False
    # Such as "<m = 64, ...>". By default the compiler chooses.
    tile: str = ""
    schedules: str = ""


class Function:
    """Builds a function op by op. Every collective is among all ranks."""

    def __init__(self, ranks: int, name: str = "main") -> None:
        self.ranks, self.name = ranks, name
        self.over = f"over [{list(range(ranks))}]"
        self.arguments: list[str] = []
        self.body: list[str] = []

    def _argument(self, declaration: str) -> str:
        name = f"%arg{len(self.arguments)}"
        self.arguments.append(f"{name}: {declaration}")
        return name

    def _add(self, op: str, result: Matrix) -> Matrix:
        """`op` is all but the result's type, which ends it."""
        result = replace(result, name=f"%{len(self.body)}")
        self.body.append(f"  {result.name} = {op} {result.type}\n")
        return result

    def _multiply(self, form: str, x: Matrix, weight: Weight, rows: int) -> Matrix:
        """`form` has a {} for the weight and its bias, which become arguments."""
        k, n = x.columns, weight.columns
        types = [x.type, Matrix(*((n, k) if weight.transposed else (k, n)), x.dtype).type]
        operands = self._argument(types[1]) + " transposed" * weight.transposed
        if weight.bias:
            types.append(f"tensor<{n}x{x.dtype}>")
            operands += f" bias {self._argument(types[2])}"
        tile = f" tile {weight.tile}" if weight.tile else ""
        using = f" using {weight.schedules}" if weight.schedules else ""
        op = f"{form.format(operands)}{tile}{using} : ({', '.join(types)}) ->"
        return self._add(op, replace(x, rows=rows, columns=n))

    def input(self, x: Matrix) -> Matrix:
        bound = f" {{commfuse.max_size = {x.rows}}}" * x.varies
        return replace(x, name=self._argument(x.type + bound))

    def all_gather(self, x: Matrix) -> Matrix:
        op = f"commfuse.all_gather {x.name} dim 0 {self.over} : {x.type} ->"
        return self._add(op, replace(x, rows=x.rows * self.ranks))

    def reduce_scatter(self, x: Matrix) -> Matrix:
        op = f"commfuse.reduce_scatter sum {x.name} dim 0 {self.over} : {x.type} ->"
        return self._add(op, replace(x, rows=x.rows // self.ranks))

    def all_reduce(self, x: Matrix, algorithm: str = "library") -> Matrix:
        op = f"commfuse.all_reduce sum {x.name} {self.over} using <{algorithm}> required :"
        return self._add(op, x)

    def all_to_all(self, x: Matrix) -> Matrix:
        op = f"commfuse.all_to_all {x.name} split 0 concat 0 {self.over} : {x.type} ->"
        return self._add(op, x)

    def ring(self, x: Matrix, peer: bool) -> Matrix:
        sources = [(rank - 1) % self.ranks for rank in range(self.ranks)]
        op = f"commfuse.collective_permute {x.name} from {sources} {self.over} {'peer' * peer} :"
        return self._add(op, x)

    def broadcast(self, x: Matrix, peer: bool) -> Matrix:
        return self._add(f"commfuse.broadcast {x.name} root 1 {self.over} {'peer' * peer} :", x)

    def absolute(self, x: Matrix) -> Matrix:
        return self._add(f"math.absf {x.name} :", x)

    def gate(self, x: Matrix, y: Matrix) -> Matrix:
        """SiLU of `x`, times `y`."""
        one = self._add("arith.constant dense<1.0> :", x)
        power = self._add(f"math.exp {self._add(f'arith.negf {x.name} :', x).name} :", x)
        divisor = self._add(f"arith.addf {one.name}, {power.name} :", x)
        silu = self._add(f"arith.divf {x.name}, {divisor.name} :", x)
        return self._add(f"arith.mulf {silu.name}, {y.name} :", x)

    def gemm(self, x: Matrix, weight: Weight) -> Matrix:
        return self._multiply(f"commfuse.gemm {x.name}, {{}}", x, weight, x.rows)

    def all_gather_gemm(self, x: Matrix, weight: Weight) -> Matrix:
        """Left to the compiler to fuse, unless a tile or a schedule is given."""
        if not (weight.tile or weight.schedules):
            return self.gemm(self.all_gather(x), weight)
        form = f"commfuse.all_gather_gemm {x.name} [{{}}] {self.over}"
        return self._multiply(form, x, weight, x.rows * self.ranks)

    def gemm_reduce_scatter(self, x: Matrix, weight: Weight) -> Matrix:
        if not (weight.tile or weight.schedules):
            return self.reduce_scatter(self.gemm(x, weight))
        form = f"commfuse.gemm_reduce_scatter sum {x.name}, {{}} {self.over}"
        return self._multiply(form, x, weight, x.rows // self.ranks)

    def returning(self, *results: Matrix) -> str:
        names = ", ".join(result.name for result in results)
        types = ", ".join(result.type for result in results)
        head = f"func.func @{self.name}({', '.join(self.arguments)}) -> ({types}) {{\n"
        return f"{head}{''.join(self.body)}  return {names} : {types}\n}}\n"


def mlp(ranks: int, shard: Matrix, up: Weight) -> str:
    f = Function(ranks)
    hidden = f.absolute(f.all_gather_gemm(f.input(shard), up))
    return f.returning(f.gemm_reduce_scatter(hidden, replace(up, columns=shard.columns)))


def gated(ranks: int, shard: Matrix, up: Weight) -> str:
    f = Function(ranks)
    x = f.all_gather(f.input(shard))
    return f.returning(f.gate(f.gemm(x, up), f.gemm(x, up)))


def layer_norm(ranks: int, x: Matrix, algorithm: str) -> str:
    wide, vector = replace(x, dtype="f32").type, f"tensor<{x.columns}xf32>"
    return f"""
func.func @main(%x: {x.type}, %r: {wide}, %w: {vector}, %b: {vector}) -> ({wide}, {x.type}) {{
  %sum, %y = commfuse.all_reduce_norm %x residual %r weight %w plus_one bias %b centered
      epsilon 1.0e-5 {Function(ranks).over} using <{algorithm}> required
      : {x.type}, {vector}, {wide}
  return %sum, %y : {wide}, {x.type}
}}
"""


def gemm(x: Matrix, weight: Weight) -> str:
    f = Function(1)
    return f.returning(f.gemm(f.input(x), weight))


def collectives(ranks: int, x: Matrix) -> str:
    f = Function(ranks)
    x = f.input(x)
    permutes = [build(x, peer) for build in (f.ring, f.broadcast) for peer in (False, True)]
    return f.returning(
        f.all_gather(x), f.reduce_scatter(x), f.all_reduce(x), f.all_to_all(x), *permutes
    )


def all_reduce(ranks: int, x: Matrix, algorithm: str, name: str = "main") -> str:
    f = Function(ranks, name)
    return f.returning(f.all_reduce(f.input(x), algorithm))


@dataclass(frozen=True)
class Projection:
    """One rank's product in a tensor-parallel layer, in bf16 with an N x K weight."""

    name: str
    # all_gather_gemm or gemm_reduce_scatter
    kind: str
    ranks: int
    m: int
    n: int
    k: int

    def alone(self, tile: str = "") -> str:
        f = Function(1, self.name)
        x = f.input(Matrix(self.m, self.k, "bf16"))
        return f.returning(f.gemm(x, Weight(self.n, transposed=True, tile=tile)))

    def with_collective(self, tile: str = "") -> str:
        f = Function(self.ranks, self.name)
        gathers = self.kind == "all_gather_gemm"
        x = f.input(Matrix(self.m // self.ranks if gathers else self.m, self.k, "bf16"))
        build = f.all_gather_gemm if gathers else f.gemm_reduce_scatter
        return f.returning(build(x, Weight(self.n, transposed=True, tile=tile)))
