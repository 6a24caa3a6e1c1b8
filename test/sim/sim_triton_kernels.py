# mypy: ignore-errors
"""Kernels for Triton to compile. Their annotations are Triton's, not Python's."""

import triton
import triton.language as tl


@triton.jit
def gemm(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, NK: tl.constexpr):
    """c = a @ b, where b is stored as [n, k] if NK."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        across = start + tl.arange(0, BK)[None, :]
        down = start + tl.arange(0, BK)[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0)
        offsets = columns * k + down if NK else down * n + columns
        right = tl.load(b + offsets, (down < k) & (columns < n), 0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))
