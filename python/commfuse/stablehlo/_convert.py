"""The steps from StableHLO to a per-rank program, in order."""

from dataclasses import dataclass

from jaxlib.mlir import ir

from commfuse import Error

from . import (
    _collectives,
    _control_flow,
    _gspmd,
    _linalg,
    _parse,
    _partition,
    _pooling,
    _scatter,
    _semantics,
    _sort,
)
from ._layout import Layout


@dataclass(frozen=True)
class Imported:
    text: str
    ranks: int
    arguments: list[Layout]
    results: list[Layout]


def import_program(source: str | bytes, is_for_cpu: bool = False) -> Imported:
    """A program that is not for CPUs alone suits every device."""
    with _parse.make_context(), ir.Location.unknown():
        try:
            module = _parse.parse(source)
            ranks = _parse.count_ranks(module)
            _gspmd.convert_to_shardy(module, ranks)
            main = _parse.inline_into_main(module)
            _parse.check(main)
            _control_flow.convert_branches(main, ranks, is_for_cpu)
            arguments, results = _partition.partition(module, main, ranks)
            _semantics.fold_empty_tensors(main)
            _semantics.follow_xla(main)
            _scatter.expand_scatters(main)
            _pooling.expand_pooling_gradients(main)
            _sort.expand_sorts(main)
            _control_flow.convert_loops(main)
            _collectives.convert_collectives(main, ranks)
            text = _linalg.convert_to_linalg(module, main, ranks)
        except ir.MLIRError as error:
            raise Error(str(error)) from None
    return Imported(text, ranks, arguments, results)
