"""The GPU's benchmarks run, at small sizes, before there is a GPU to spend on finding out."""

import json
import os
import subprocess
import sys

import pytest

import fheaccel as fa
from tests.helpers import ROOT
from tests.helpers.gpu import virtual_gpu

# Nsight Compute cannot attach to the virtual GPU. This runs its program, and answers in its format.
NCU = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
"$@" || exit
echo '==PROF== Disconnected from process 1'
echo '"ID","Kernel Name","Grid Size","Metric Name","Metric Unit","Metric Value"'
echo '"0","void <unnamed>::ntt_inner<(bool)1>(const Job *, int)","(8, 1, 1)","bytes","byte","1,024"'
"""


def run(*command, **environment):
    command = [*map(str, command)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_step_that_hangs_or_fails_hides_neither_its_results_nor_the_next_step(tmp_path):
    script = """if True:
        import sys
        from pathlib import Path
        from bench.check.__main__ import Report, run
        from bench.check.plan import Step

        def step(seconds, code):
            report = 'print("result: {\\\\"figure\\\\": 7}"); '
            return Step("", seconds, [[sys.executable, "-c", report + code]])

        steps = {
            "hangs": step(3, "import time; time.sleep(600)"),
            "fails": step(60, "raise SystemExit('the cause')"),
            "absent": Step("", 60, [["no-such-program"]]),
            "passes": step(60, "pass"),
        }
        assert run(steps, 1, Report(Path(sys.argv[1]))) == ["hangs", "fails", "absent"]
    """
    run(sys.executable, "-c", script, tmp_path)
    hangs, fails, absent, passes = json.loads((tmp_path / "gpu_check.json").read_text()).values()
    assert (hangs["outcome"], fails["outcome"]) == ("out of time", "failed")
    assert hangs["figure"] == fails["figure"] == passes["figure"] == 7
    assert fails["last_line"] == "the cause" and "no-such-program" in absent["outcome"]
    assert "fails: the cause" in (tmp_path / "gpu_check.log").read_text()


@pytest.mark.gpu
@pytest.mark.slow
def test_the_check_of_a_real_gpu(tmp_path):
    (tmp_path / "ncu").write_text(NCU)
    (tmp_path / "ncu").chmod(0o755)
    steps = "machine", "operations", "resnet20", "batch", "ranks", "ncu"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    command = *virtual_gpu("--nccl=2.28.9"), "bench/gpu_check.sh", "--small", *steps
    run(*command, OUT=str(tmp_path), **environment)
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert report["machine"]["gpu"] == "Virtual GPU" and report["ranks"]["nccl"] == "2.28.9"
    bits = [same for step in report.values() for name, same in step.items() if "bits" in name]
    assert bits == [True] * 5
    assert report["ncu"]["launches"] == [
        {"kernel": "ntt_inner", "grid": "(8, 1, 1)", "bytes": "1024"}
    ]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_h100_chip_agrees_with_a_counted_multiplication():
    virtual_gpu()
    counted = json.loads(run(sys.executable, "-m", "bench.estimate", "multiply", "--json"))
    projected = fa.accel.project("multiply", "h100", levels=25)
    assert projected.parameters == f"our own ({fa.Params.ckks(24)!r})"
    assert projected.seconds == pytest.approx(counted["seconds"], rel=0.15)
