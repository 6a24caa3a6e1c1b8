"""Gets forward and backward graphs from PyTorch, and hands them back rewritten."""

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
    # A hit in this cache would skip the rewrite.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_graphs(graph, example_inputs, settings)


# torch.compiler.reset() calls this. It leaves the graphs themselves in their modules' globals.
backend.reset = release_all  # type: ignore[attr-defined]


def _with_eager(graph: GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Any:
    def make_compiler(phase: str) -> Callable[..., Any]:
        def compile_graph(module: GraphModule, _: object) -> Any:
            sites, reordering = rewrite(module, phase, settings)
            release_with(module, sites)
            run: Any = make_boxed_func(module.forward)
            if reordering:
                run = reordering.guard(run, make_boxed_func(reordering.as_written.forward))
                run._boxed_call = True
            return run

        return compile_graph

    return aot_autograd(
        fw_compiler=make_compiler("forward"),
        bw_compiler=make_compiler("backward"),
        keep_inference_input_mutations=True,
    )(graph, example_inputs)


def _with_inductor(graph: GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Any:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_graph(module: GraphModule, inputs: Sequence[Any], **flags: Any) -> Any:
        phase = "backward" if flags.get("is_backward") else "forward"
        sites, reordering = rewrite(module, phase, settings)
        # Inductor does not know that our op is a collective, which must keep its turn.
        with torch._inductor.config.patch(
            reorder_for_locality=False, reorder_for_peak_memory=False
        ):
            compiled: Any = compile_fx_inner(
                reordering.as_written if reordering else module, inputs, **flags
            )
            if reordering:
                with torch._guards.TracingContext.report_output_strides():
                    other: Any = compile_fx_inner(module, inputs, **flags)
                # Backward is compiled for the strides of what forward saves.
                if other.output_strides == compiled.output_strides:
                    compiled.current_callable = reordering.guard(other, compiled.current_callable)
        release_with(compiled, sites)
        return compiled

    return compile_fx(graph, example_inputs, inner_compile=compile_graph)
