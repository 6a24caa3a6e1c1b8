"""Functions whose meaning is easily lost in conversion, against values worked out by hand."""

import commfuse
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

BYTES, ONES = np.full((1, 4), 200, np.uint8), np.ones((4, 1), np.uint8)
IMAGE = np.ones((1, 128, 3, 3), jnp.bfloat16)


def run(function, *arguments, device="cpu"):
    text = jax.jit(function).lower(*arguments).as_text()
    return commfuse.stablehlo.run(text, *arguments, device=device)[0]


def pooling_gradient(stride):
    return jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), stride, "VALID").sum())


CASES = {
    "bf16 convolution": (lambda a, b: lax.conv(a, b, (1, 1), "VALID"), [IMAGE, IMAGE], [1152]),
    "bf16 scan": (lambda x: jnp.cumsum(x)[-1], [np.ones(1024, jnp.bfloat16)], [1024]),
    "unsigned dot": (
        lambda a, b: lax.dot(a, b, preferred_element_type=np.int32),
        [BYTES, ONES],
        [800],
    ),
    "unsigned dot in f32": (
        lambda a, b: jnp.matmul(a, b, preferred_element_type=np.float32),
        [BYTES, ONES],
        [800],
    ),
    "unsigned convolution": (
        lambda a, b: lax.conv(a, b, (1, 1), "VALID", preferred_element_type=np.int32),
        [BYTES.reshape(1, 1, 2, 2), ONES.reshape(1, 1, 2, 2)],
        [800],
    ),
    "ties in a pool": (pooling_gradient((2, 2)), [np.ones((2, 2), np.float32)], [1, 0, 0, 0]),
    "ties in overlapping pools": (
        pooling_gradient((1, 1)),
        [np.ones((2, 3), np.float32)],
        [1, 1, 0, 0, 0, 0],
    ),
}


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("name", CASES)
def test_a_known_value(name, device):
    function, arguments, expected = CASES[name]
    assert run(function, *arguments, device=device).ravel().tolist() == expected


def test_long_sums_of_f32():
    assert run(jnp.mean, np.ones((8192, 4096), np.float32)) == 1
    weight = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    wide = weight.astype(np.float64)
    assert run(jnp.var, weight) == pytest.approx(wide.var(), rel=1e-6)
    assert run(jnp.linalg.norm, weight) == pytest.approx(np.linalg.norm(wide), rel=1e-6)


@pytest.mark.parametrize("trips, expected", [(2**31 - 1, 1), (2, np.sin(np.sin(1)))])
def test_a_loop_runs_only_in_the_branch_that_is_taken(trips, expected):
    def function(n, x):
        return lax.cond(n < 100, lambda: lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x), lambda: x)

    np.testing.assert_allclose(
        run(function, np.int32(trips), np.ones(64, np.float32)), expected, 1e-6
    )
