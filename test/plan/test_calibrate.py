"""commfuse-calibrate on logs and tables of a made-up machine, and on this one."""

import json
import re
import subprocess
import sys

import pytest
from e2e_support import ROOT, output_of, tool
from plan_support import GPUS, KINDS, SIZES, library_us, nccl_log, refusal, true_us

TABLE = "collective,ranks,bytes,time_us\nall_reduce,8,1024,30.5\nalltoall,4,65536,41\n"
CHECK = ["--check", "--target", "h100-sxm"]
TABLE_ROWS = [("all_reduce, 8 ranks", 1024, 30.5), ("all_to_all, 4 ranks", 65536, 41)]


def save(directory, content, name="input.txt"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_rows(path, *options):
    report = json.loads(output_of("commfuse-calibrate", path, *CHECK, "--json", *options))
    return [(row["series"], row["bytes"], row["measured_us"]) for row in report["rows"]]


def logged_rows(kind, ranks=8, nodes=1):
    series = f"{kind}, {ranks} ranks" + (f" on {nodes} nodes" if nodes > 1 else "")
    return [(series, size, round(true_us(kind, ranks, size, nodes), 2)) for size in SIZES]


@pytest.mark.parametrize("version", [2020, 2023, 2025])
def test_reads_several_runs_of_every_version(tmp_path, version):
    runs = [(kind, 8, 1) for kind in KINDS] + [("all_gather", 2, 1), ("all_reduce", 16, 2)]
    log = save(tmp_path, "".join(nccl_log(*run, version) for run in runs))
    assert read_rows(log) == [row for run in runs for row in logged_rows(*run)]


INFO = "node-0:700:731 [0] NCCL INFO Connected all rings, 16 channels\n"
TUNING = "node-0:700:700 [0] NCCL INFO 524288 Bytes -> Algo 0 proto 1 time 51.603912\n"
WARN = "\nnode-0:700:731 [0] transport/net_ib.cc:115 NCCL WARN NET/IB : Got async event 3\n"
TERMINALS = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "web page": lambda log: log.replace("  ", "\xa0 "),
    "utf-16": lambda log: log.encode("utf-16"),
    "prompt": lambda log: "\ufeff\x1b[32mme@box\x1b[0m$ ./build/all_reduce_perf -b 1K\n" + log,
    "warnings": lambda log: log.replace("\n", "\n" + WARN + "[1712.5] UCX WARN 3 ports are down\n"),
    "info inside rows": lambda log: log.replace("sum -1", "sum -1" + INFO),
    "mpirun tags": lambda log: re.sub("(?m)^|(?<=sum -1)", "[1,0]<stdout>:", log),
    "srun labels": lambda log: re.sub("(?m)^", " 0: ", log),
    "without hashes": lambda log: log.replace("#  ", "  ").replace("# ", " ").replace("#\n", "\n"),
    "quoted in a mail": lambda log: re.sub("(?m)^", "> ", log),
    "tuning messages": lambda log: re.sub(r"sum -1|(?<=\d) +0(?= )", rf"\g<0>{TUNING * 3}", log),
    "a run that died": lambda log: nccl_log("all_reduce", 16, 2).split("#     ")[0] + log,
}


@pytest.mark.parametrize("change", TERMINALS.values(), ids=TERMINALS)
def test_reads_a_log_as_a_terminal_saves_it(tmp_path, change):
    assert read_rows(save(tmp_path, change(nccl_log("all_reduce")))) == logged_rows("all_reduce")


def test_options_supply_what_a_log_lacks(tmp_path):
    unchecked = re.sub(r"(?<=\.\d\d) +0\b(?!\.)", " N/A", nccl_log("all_gather", 16, 2))
    log = save(tmp_path, re.sub("#  Rank.*\n", "", unchecked))
    assert "give --collective" in refusal("commfuse-calibrate", log, "--check")
    known = ["--collective", "all_gather"]
    assert "give --ranks" in refusal("commfuse-calibrate", log, "--check", *known)
    assert read_rows(log, *known, "--ranks", 16, "--nodes", 2) == logged_rows("all_gather", 16, 2)


def test_an_old_all_to_all_is_not_taken_for_a_gather(tmp_path):
    """Before 2021 its columns were those of a gather, with a blank "redop"."""
    text = """
    #       size     count   type  redop    time  algbw  busbw  error    time  algbw  busbw  error
       268435456   1048576  float         520935   0.52   0.51  0e+00  519562   0.52   0.51  1e+00
    """
    group = ["--ranks", 64, "--nodes", 8]
    assert "give --collective" in refusal(
        "commfuse-calibrate", save(tmp_path, text), *CHECK, *group
    )
    rows = [("all_to_all, 64 ranks on 8 nodes", 268435456, 520935)]
    assert read_rows(save(tmp_path, "alltoall result" + text), *group) == rows
    assert read_rows(save(tmp_path, text), *group, "--collective", "all_to_all") == rows


def test_reads_the_json_form(tmp_path):
    def result(size):
        time = round(true_us("all_reduce", 8, size), 2)
        rate = size / time / 1000
        timing = {"time": time, "alg_bw": rate, "bus_bw": rate * 1.75, "nwrong": 0}
        names = {"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "-1"}
        return names | {"out_of_place": timing, "in_place": timing | {"time": 2 * time}}

    device = {"rank": 0, "hostname": "node-0", "device_info": "NVIDIA H100 80GB HBM3"}
    log = {
        "args": ["./build/all_reduce_perf", "-g", "8"],
        "config": {"nthreads": 1, "ngpus": 8, "devices": [device]},
        "results": [result(size) for size in SIZES],
    }
    assert read_rows(save(tmp_path, json.dumps(log))) == logged_rows("all_reduce")


def test_asks_for_what_it_would_have_to_guess(tmp_path):
    profile = tmp_path / "new.json"
    assert "--target" in refusal("commfuse-calibrate", save(tmp_path, TABLE), "-o", profile)
    log = save(tmp_path, nccl_log("all_reduce", gpu="NVIDIA B200"))
    error = refusal("commfuse-calibrate", log, "--target", "a100-sxm", "-o", profile)
    assert "another kind of chip" in error
    log = save(tmp_path, nccl_log("all_reduce", 4, 2))
    assert "--ranks-per-node" in refusal("commfuse-calibrate", log, "-o", profile)
    output_of("commfuse-calibrate", log, "--ranks-per-node", 8, "-o", profile)
    assert json.loads(profile.read_text())["ranks_per_node"] == 8


def test_leaves_out_other_collectives_and_says_so(tmp_path):
    other = nccl_log("all_reduce", version=2025).replace("all_reduce_perf", "sendrecv_perf")
    log = save(tmp_path, other + nccl_log("all_gather"))
    assert read_rows(log) == logged_rows("all_gather")
    assert "11 row(s) of other collectives" in output_of("commfuse-calibrate", log, "--check")


SPREADSHEETS = {
    "bom and crlf": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "title": "Timings of May,,,\n\n" + TABLE + ",,,\n",
    "case and spaces": TABLE.upper().replace(",", " , ").replace("TIME_US", "Time us"),
    "data frame": TABLE.replace(",8,1024,", ",8.0,1024.0,"),
    "quotes": re.sub("([^,\n]+)", r'"\1"', TABLE),
    "notes": 'notes,collective,ranks,bytes,time_us\n"a, ""b""\nc",AllReduce,8,1024,30.5\n'
    "[spike],all_gather,8,8,99\n,all-to-all,4,65536,41",
}


@pytest.mark.parametrize("text", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_reads_a_table_as_a_spreadsheet_saves_it(tmp_path, text):
    assert read_rows(save(tmp_path, text)) == TABLE_ROWS


LOG = nccl_log("all_reduce")
BAD = [
    (TABLE.replace(",time_us", ""), "column 'time_us' is missing"),
    (TABLE.replace("bytes", "byts"), "unknown column 'byts'; is it 'bytes'?"),
    (TABLE.replace("30.5", "-30.5"), "line 2: field 'time_us' must be a positive number"),
    (TABLE.replace("41", "nan"), "line 3: field 'time_us' must be a positive number"),
    (TABLE.replace(",", ";").replace("30.5", "30,5"), "such as 1234.5, not '30,5'"),
    (TABLE.replace("30.5", "30,5"), "line 2: the row has 5 fields, and the header 4"),
    (TABLE.replace("30.5", '"30.5'), "line 2: a quote"),
    (TABLE.replace(",41", ""), "line 3: field 'time_us' is missing"),
    (TABLE.replace("1024", str(2**64 + 1024)), "field 'bytes' must be a whole number"),
    (TABLE.replace("alltoall", "gossip"), "field 'collective' must be all_gather"),
    ("gpu,collective,ranks,bytes,time_us\nA100,alltoall,2,8,9\nB200,alltoall,2,8,9", "--gpu"),
    (LOG.replace(" 30.02", " -30.02"), "line 16: field 'time' must be a positive number"),
    (LOG.replace(" 30.02", " fast"), "field 'time' must be a positive number"),
    (LOG.replace("  4096 ", f"{2**64 + 4096} ", 1), "field 'size' must be a whole number"),
    (LOG.replace("  4096 ", " -4096 ", 1), "field 'size' must be a whole number"),
    (LOG.replace(" 30.09", ""), "field 'algbw' must be size / time"),
    (LOG.replace("time", "tiem"), "field 'time' is missing from the header"),
    (LOG[: LOG.index(" 30.09")], "field 'time' is missing"),
    (re.sub(r"#  Rank  [4-7].*\n", "", LOG), "but all_reduce on 4 ranks gives"),
    (LOG[: LOG.index("   1024  ")], "no usable measurements"),
    ("Dear diary\n", "is neither the output of nccl-tests"),
    ("", "is neither the output of nccl-tests"),
]


@pytest.mark.parametrize("text, message", BAD, ids=range(len(BAD)))
def test_refuses_bad_input_with_the_file_and_field(tmp_path, text, message):
    path, profile = save(tmp_path, text), tmp_path / "new.json"
    error = refusal("commfuse-calibrate", path, "-o", profile)
    assert str(path) in error and message in error
    assert not profile.exists()


def test_refuses_an_unknown_gpu_and_its_own_input(tmp_path):
    log = save(tmp_path, nccl_log("all_reduce", gpu="Tesla V100"))
    assert "'Tesla V100'; give the nearest" in refusal("commfuse-calibrate", log, "--check")
    assert "would overwrite the input" in refusal("commfuse-calibrate", log, "-o", log)


def test_the_profile_predicts_sizes_and_collectives_that_were_not_in_the_log(tmp_path):
    runs = [("all_gather", 8, 1), ("all_reduce", 8, 1), ("all_reduce", 16, 2)]
    log = save(tmp_path, "".join(nccl_log(*run, gpu="NVIDIA A100-SXM4-80GB") for run in runs))
    profile = tmp_path / "slow.json"
    report = output_of("commfuse-calibrate", log, "-o", profile)
    assert float(re.search(r"(?m)^all +33 +([\d.]+)%", report)[1]) < 5
    fields = json.loads(profile.read_text())
    assert (fields["name"], fields["arch"]) == ("slow", "sm_80")
    assert str(log) in fields["sources"]
    for kind, ranks, nodes in [*runs, ("reduce_scatter", 8, 1)]:
        for size in (2**13, 2**21, 2**29):
            expected = true_us(kind, ranks, size, nodes)
            assert library_us(kind, ranks, size, profile) == pytest.approx(expected, rel=0.15)


def test_measures_this_machine_and_shows_progress(tmp_path):
    profile = tmp_path / "here.json"
    done = tool("commfuse-calibrate", "--measure", "--max-bytes", 1024, "--json", "-o", profile)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    series = {row["series"].removesuffix(", 2 ranks") for row in rows}
    assert {"copy", "all_gather", "all_to_all", "all_reduce (two-shot)"} < series
    assert f"] {len(rows)}/{len(rows)} " in done.stderr.splitlines()[-1]
    assert json.loads(profile.read_text())["arch"] == "host"
    assert library_us("all_gather", 2, 1024, profile) > 0


def test_the_script_refits_only_the_profiles_that_have_rows(tmp_path):
    for name in GPUS:
        save(tmp_path, (ROOT / "targets" / f"{name}.json").read_text(), f"{name}.json")
    lines = ["source,gpu,collective,ranks,bytes,time_us"] + [
        f"{source},B200,all_gather,8,{size},{true_us('all_gather', 8, size) * factor}"
        for source, factor in (("one", 1), ("other", 1.25))
        for size in SIZES
    ]
    save(tmp_path, "\n".join(lines), "rows.csv")
    command = [sys.executable, ROOT / "scripts/fit_profiles.py", tmp_path, "--targets", tmp_path]
    report = subprocess.check_output([*command, "--by-source"], text=True)
    # Each source is predicted by the other alone.
    for source, expected in (("one", 25), ("other", 20)):
        median = re.search(rf"b200, {source} \| NCCL, one node \| 11 \| ([\d.]+)%", report)[1]
        assert float(median) == pytest.approx(expected, abs=2)
    assert json.loads((tmp_path / "b200.json").read_text())["sources"] == ["one", "other"]
    assert (tmp_path / "h100-sxm.json").read_text() == (ROOT / "targets/h100-sxm.json").read_text()
