"""nvcc's PTX must give NumPy's results, and no report unless the source has a bug."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import pytest
from sim_nvcc import compile_to_ptx
from sim_rig import SEEDS, Argument, Array, Rig, SimulatorError

THREADS = 64

each_seed = pytest.mark.parametrize("seed", SEEDS)


def integers(*shape: int, bound: int = 1000, seed: int = 0) -> Array:
    return np.random.default_rng(seed).integers(-bound, bound, shape, np.int32)


def zeros(*shape: int) -> Array:
    return np.zeros(shape, np.int32)


def tabulate(kernel: str, inputs: Sequence[Array], like: Array) -> Array:
    rig = Rig()
    results = rig.upload(np.zeros_like(like, order="C"))
    arguments = [*map(rig.upload, inputs), results]
    rig.launch(compile_to_ptx("Arithmetic.cu"), kernel, [1], [len(like)], arguments)
    return rig.download(results)


def cooperate(
    rig: Rig, kernel: str, arguments: Sequence[Argument], blocks: int = 1, gpu: int = 0
) -> None:
    rig.launch(compile_to_ptx("Cooperation.cu"), kernel, [blocks], [THREADS], arguments, gpu=gpu)


def integer_results(a: int, b: int) -> list[int]:
    def divide(x: int, y: int) -> int:
        return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)

    word = 2**32
    u, v = a % word, b % word
    pool = (v * word + u).to_bytes(8, "little")
    permuted = int.from_bytes(bytes(pool[i] for i in (0, 5, 2, 7)), "little")
    return [
        *((u + v) % word, (u - v) % word, u * v % word, a * b, a * b >> 32, u * v >> 32),
        *(divide(a, b), a - b * divide(a, b), u // v, divide(a, 7), divide(a * b, 1000003)),
        *(min(a, b), max(u, v), abs(a), a >> v % 32, u >> v % 32, (u << v % 32) % word),
        *(((u & v) ^ ~u) % word, u.bit_count(), 32 - (u >> 9).bit_length()),
        *(int(f"{u:032b}"[::-1], 2), permuted, ((v * word + u) >> 20) % word),
        *((a + 128) % 256 - 128, u >> 5 & 0x7FF, a < b, u < v),
    ]


def test_integers() -> None:
    a = integers(256, bound=2**31 - 1)
    b = integers(256, bound=2**31 - 1, seed=1) >> np.arange(256, dtype=np.int32) % 24 | 1
    expected = np.array(list(map(integer_results, a.tolist(), b.tolist())), np.int64)
    np.testing.assert_array_equal(tabulate("integers", [a, b], expected), expected)


def test_floats_are_exact() -> None:
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 256)) * 10.0 ** rng.integers(-6, 3, (2, 256))).astype("f4")
    a[:4] = [0.5, 1.5, -2.5, 1 + 2**-8]  # Ties.
    columns = [
        *(a + b, a * b, a / b, np.sqrt(abs(a)), np.minimum(a, b), np.maximum(a, b)),
        *(np.copysign(a, b), np.floor(a), np.rint(a), np.trunc(a), a.astype("f8") * b + 1),
        *(a.astype("f2"), a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)),
        *(a.astype("f2") * b.astype("f2"), a.clip(0, 1), np.where(a > b, a, -b)),
    ]
    expected = np.stack([column.astype("f4") for column in columns], 1)
    np.testing.assert_array_equal(tabulate("floats", [a, b], expected), expected)


def test_wide_integers() -> None:
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 64, 2), np.uint64)
    x, y = ([int.from_bytes(row.tobytes(), "little") for row in each] for each in (a, b))
    results = [(i + j, i - j, i * j) for i, j in zip(x, y, strict=True)]
    words = [[[value % 2**64, (value >> 64) % 2**64] for value in row] for row in results]
    expected = np.array(words, np.uint64)
    np.testing.assert_array_equal(tabulate("wideIntegers", [a, b], expected), expected)


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("singleFunctions", "f4"), ("doubleFunctions", "f8")]
)
def test_math_library(kernel: str, dtype: str) -> None:
    a = np.random.default_rng(0).uniform(-8, 8, 256).astype(dtype)
    x = a.astype("f8")
    size, angle = abs(x), x * 2**30
    columns = [
        *(np.exp(x), np.expm1(x), np.log(size), np.log1p(size), size**x, np.tanh(x)),
        *(np.vectorize(math.erf)(x), size**-0.5, np.sin(x), np.tan(x), np.arctan2(x, 3)),
        *(np.sin(angle), np.cos(angle)),
    ]
    expected = np.stack(columns, 1).astype(dtype)
    tolerance = 4 * float(np.finfo(dtype).eps)
    np.testing.assert_allclose(tabulate(kernel, [a], expected), expected, rtol=tolerance)


def test_warp_and_block_exchanges() -> None:
    a = np.stack([integers(32), 1 + abs(integers(32)), -abs(integers(32))])
    lane, positive = np.arange(32), a > 0
    sources = [
        *(np.full(32, 5), lane // 8 * 8 + 3, lane ^ 6),
        *(np.where(lane < 2, lane, lane - 2), np.where(lane > 28, lane, lane + 3)),
    ]
    ballot = np.packbits(positive, 1, bitorder="little").view(np.int32)[:, 0]
    of_warp = [ballot, positive.any(1), positive.all(1), a.max(1)]
    columns = [
        *(a[:, source].ravel() for source in sources),
        *(np.repeat(value, 32) for value in of_warp),
        *(np.full(a.size, value) for value in (positive.sum(), positive.any(), positive.all())),
    ]
    expected = np.stack(columns, 1).astype(np.int32)
    np.testing.assert_array_equal(tabulate("exchanges", [a], expected), expected)


def test_divergence_calls_and_local_memory() -> None:
    def steps(value: int) -> int:
        return 0 if value == 1 else 1 + steps(3 * value + 1 if value % 2 else value // 2)

    counts = [sum(steps(v) % 16 == i % 16 for v in range(1, i + 1)) for i in range(THREADS)]
    expected = np.array(counts, np.int32)
    np.testing.assert_array_equal(tabulate("control", [], expected), expected)


@each_seed
def test_last_block_sums(seed: int) -> None:
    values, rig = integers(9, THREADS), Rig(seed)
    buffers = [rig.upload(array) for array in (values, zeros(9), zeros(1), zeros(1))]
    cooperate(rig, "lastBlockSums", buffers, blocks=9)
    assert rig.download(buffers[-1]) == values.sum()


def relay(kernel: str, first: Array, seed: int) -> Array:
    gpus = 3
    rig = Rig(seed, gpus)
    inboxes = [rig.upload(first * (i == 0), i % gpus) for i in range(gpus + 1)]
    flags = [rig.upload(zeros(1) + (i == 0), i % gpus) for i in range(gpus + 1)]
    for gpu in reversed(range(gpus)):
        arguments = [inboxes[gpu], flags[gpu], inboxes[gpu + 1], flags[gpu + 1]]
        cooperate(rig, kernel, arguments, gpu=gpu)
    return rig.download(inboxes[-1])


@each_seed
def test_relay_between_gpus_needs_system_scope(seed: int) -> None:
    first = integers(THREADS)
    expected = first + 3 * np.arange(THREADS)
    np.testing.assert_array_equal(relay("relayInSystem", first, seed), expected)
    with pytest.raises(SimulatorError, match=r"(?s)data race.*\.gpu"):
        relay("relayInDevice", first, seed)


@each_seed
def test_cp_async_of_each_size(seed: int) -> None:
    values, rig = integers(7 * THREADS), Rig(seed)
    results = rig.upload(zeros(7 * THREADS))
    cooperate(rig, "reverseWithCpAsync", [rig.upload(values), results])
    values[:THREADS] &= 0xFFFF
    values[THREADS + 1 : 3 * THREADS : 2] = 0
    values[3 * THREADS + 3 :: 4] = 0
    np.testing.assert_array_equal(rig.download(results), values[::-1])


@each_seed
def test_bulk_copies_with_a_barrier(seed: int) -> None:
    values, rig = integers(5, THREADS), Rig(seed)
    results = rig.upload(zeros(5, THREADS))
    cooperate(rig, "reverseWithBulkCopies", [rig.upload(values), results, np.int32(5)])
    np.testing.assert_array_equal(rig.download(results), -values[:, ::-1])


@each_seed
def test_distributed_shared_memory(seed: int) -> None:
    values, rig = integers(3, 4, THREADS), Rig(seed)
    results = rig.upload(zeros(*values.shape))
    cooperate(rig, "rotateInCluster", [rig.upload(values), results], blocks=12)
    np.testing.assert_array_equal(rig.download(results), np.roll(values, -1, axis=1))


@each_seed
def test_multicast_with_remote_arrivals(seed: int) -> None:
    values, rig = integers(5, 2, THREADS), Rig(seed)
    results = rig.upload(zeros(2, THREADS))
    tensor_map = rig.tensor_map(rig.upload(values), (1, 1, THREADS), swizzle_bytes=0)
    cooperate(rig, "sumWithMulticast", [tensor_map, results, np.int32(5)], blocks=2)
    sums = values.prod(1).sum(0)
    np.testing.assert_array_equal(rig.download(results), [sums, -sums])
