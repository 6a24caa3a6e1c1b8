"""The results of the bundle as a short table in Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from runner import Json

HEADER = ["Benchmark", "Variant", "Against", "Speed", "Range", "Basis"]


def make_row(name: str, variant: str, peer: str, speeds: list[float], basis: str) -> list[str]:
    mean, spread = statistics.geometric_mean(speeds), f"{min(speeds):.2f}-{max(speeds):.2f}"
    return [name, variant, peer, f"{mean:.2f}", spread, basis]


def list_rows(name: str, result: Json) -> Iterator[list[str]]:
    functions = result.get("functions", {}).values()
    for variant, about in result.get("variants", {}).items():
        if speeds := [f["speed"][variant] for f in functions if variant in f["speed"]]:
            yield make_row(name, variant, result["baseline"], speeds, about["basis"])

    by_kind = defaultdict(list)
    for timing in result.get("timings", []):
        by_kind[timing["kind"]].append(timing)
    for kind, timings in by_kind.items():
        peers = ", ".join(sorted({timing["fastest_peer"] for timing in timings}))
        speeds = [timing["speed"] for timing in timings]
        yield make_row(name, kind, peers, speeds, timings[0]["basis"])


def write_table(report: Json) -> str:
    cases = report["cases"]
    machine = f"{report['gpus']} x {report['gpu']}" if report["gpus"] else "the simulator"
    counts = ", ".join(f"{count} {status}" for status, count in report["counts"].items())
    lines = [f"commfuse on {machine}, compiled for {report['target']}: {counts}."]
    for status in ("failed", "skipped"):
        if names := [name for name, result in cases.items() if result["status"] == status]:
            lines.append(f"{status.capitalize()}: {', '.join(names)}.")
    if rows := [row for name, result in cases.items() for row in list_rows(name, result)]:
        lines += ["", "A speed is the other's time over the variant's, as a geometric mean.", ""]
        lines += [f"| {' | '.join(row)} |" for row in [HEADER, ["---"] * len(HEADER), *rows]]
    return "\n".join(lines) + "\n"
