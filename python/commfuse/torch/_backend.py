"""Gets forward and backward graphs from PyTorch, and hands them back rewritten."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from ._rewrite import rewrite
from ._settings import Settings
from ._site import release_all, release_with


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are those of `commfuse.compile`, and `inductor` to compile the other ops.

    With `device="sim"`, regions of CPU tensors run as GPU kernels on the simulator.
    """
    if mode not in (None, "default"):
        raise ValueError(f"the commfuse backend takes `options`, and has no mode {mode!r}")
    choices = dict(options or {})
    compile_graphs = _with_inductor if choices.pop("inductor", False) else _with_eager
    settings = Settings.check(choices)
    _keep_compiling()
    # A hit in this cache would skip the rewrite.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_graphs(graph, example_inputs, settings)


# torch.compiler.reset() calls this. It leaves the graphs themselves in their modules' globals.
backend.reset = release_all  # type: ignore[attr-defined]


def _keep_compiling() -> None:
    """At its limit one rank alone could turn to eager mode, and never meet the others' regions."""
    config, current = torch._dynamo.config, torch._guards.CompileContext.current_compile_id()
    if current and (current.frame_compile_id or 0) + 1 >= config.recompile_limit:
        warnings.warn(
            "commfuse raises torch._dynamo.config.recompile_limit, as all ranks must stay compiled",
            stacklevel=1,
        )
        config.recompile_limit += 1


def _with_eager(graph: GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Any:
    def make_compiler(phase: str) -> Callable[..., Any]:
        def compile_graph(module: GraphModule, _: object) -> Any:
            release_with(module, rewrite(module, phase, settings))
            return make_boxed_func(module.forward)

        return compile_graph

    return aot_autograd(
        fw_compiler=make_compiler("forward"),
        bw_compiler=make_compiler("backward"),
        keep_inference_input_mutations=True,
    )(graph, example_inputs)


def _with_inductor(graph: GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Any:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_graph(module: GraphModule, inputs: Sequence[Any], **flags: Any) -> Any:
        sites = rewrite(module, "backward" if flags.get("is_backward") else "forward", settings)
        # Inductor does not know that our op is a collective, which must keep its turn.
        with torch._inductor.config.patch(
            reorder_for_locality=False, reorder_for_peak_memory=False
        ):
            compiled = compile_fx_inner(module, inputs, **flags)
        release_with(compiled, sites)
        return compiled

    return compile_fx(graph, example_inputs, inner_compile=compile_graph)
