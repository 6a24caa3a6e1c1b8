"""The kinds of case that the GPU bundle holds."""

from dataclasses import dataclass, field
from typing import Any

# Choices of commfuse-compile.
KERNEL = ["--fuse", "always", "--gemm", "generated"]
PIPELINE = ["--fuse", "always", "--gemm", "library"]
LIBRARIES = ["--fuse", "never", "--gemm", "library", "--overlap", "never"]
GENERATED = ["--gemm", "generated"]
TUNED = ["--tune", "on"]

MOST_PUSHED_BYTES = 256 << 10


@dataclass
class Setting:
    """What the cases are made for."""

    profile: dict[str, Any]
    # Those that the compiler can use on the target.
    tiles: list[str]
    # Whether sizes must suit the simulator.
    small: bool

    def all_reduce_groups(self) -> dict[str, list[str]]:
        """Algorithms, in groups that a machine can run either all or none of."""
        groups = {"all-reduce": ["push", "one_shot", "two_shot"]}
        return groups | {"multimem": ["multimem"]} if self.profile["multicast"] else groups


@dataclass
class Variant:
    source: str
    choices: list[str]
    # In a benchmark: if not "0", rank 0 runs alone behind a link of this many GB/s.
    link: str = "0"


@dataclass
class Check:
    """Each variant is compared with `reference`, if there is one, run unfused on the CPU."""

    name: str
    reference: str
    variants: dict[str, Variant]
    # More options and environment variables for commfuse-run.
    flags: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    # If set, the run must fail with a message that holds this.
    error: str = ""
    # The case is skipped on fewer GPUs. By default, ranks then share one.
    gpus: int = 1
    # If set, a directory whose in.st gives the inputs, and whose out.st is the reference.
    recording: str = ""
    # If set, the tool of compute-sanitizer that watches the run.
    sanitizer: str = ""


@dataclass
class Benchmark:
    """Functions of one name are timed in turns. The first variant is the baseline."""

    name: str
    variants: dict[str, Variant]
    # By function, what the results should say about it.
    facts: dict[str, dict[str, Any]]
    gpus: int = 1
    # Whether a variant may also run from a graph. Its faster way counts.
    graphs: bool = True


@dataclass
class Script:
    """A file of the source tree that runs under torchrun, with the wheel."""

    name: str
    script: str
    arguments: list[str]
    # Or 0 for one on each GPU.
    ranks: int
    # The Python modules that it needs besides PyTorch and the wheel's own.
    modules: list[str] = field(default_factory=list)
    # If so, it has the GPUs to itself, and prints a JSON object for each function that it times.
    is_benchmark: bool = False
    gpus: int = 1


Case = Check | Benchmark | Script
