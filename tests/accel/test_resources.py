"""Parts follow the resources that they are, and sweeps try several values of those."""

import csv
import json
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import fheaccel as fa
from fheaccel.accel import chip_file, economics
from fheaccel.cli import app
from fheaccel.models import registry

SMALL = ("--levels", 4, "--log-n", 12)


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def area(chip="cinnamon-4", **changes):
    return economics.die_area(chip_file.load(chip, changes))


def test_a_part_grows_with_its_resource():
    assert area(core={"scratchpad": "448 MiB"}) == pytest.approx(area() + 7 * 80.9)
    ntt = 34.08 + 1.04 + 1.33
    assert area(units={"ntt": {"lanes": 4096}}) == pytest.approx(area() + 3 * ntt)
    assert area(units={"ntt": {"count": 2}}) == pytest.approx(area() + ntt)
    usual, larger = (
        fa.accel.project("ntt", "cinnamon-4", levels=2, changes=changes)
        for changes in ({}, {"core.scratchpad": "448 MiB"})
    )
    assert larger.power_watts > 2 * usual.power_watts
    assert larger.cost_dollars > 4 * usual.cost_dollars


def test_a_file_that_scales_its_own_parts_is_not_scaled_twice(tmp_path):
    text = 'base = "cinnamon-4"\ncore.scratchpad = "112 MiB"\n'
    (tmp_path / "restated.toml").write_text(text + "parts.registers.count = 2")
    (tmp_path / "plain.toml").write_text(text)
    for name in "restated.toml", "plain.toml":
        assert area(tmp_path / name) == pytest.approx(area() + 80.9)


def test_an_area_that_no_part_accounts_for_is_not_determined():
    result = fa.accel.project("ntt", "bts", levels=2, changes={"core.scratchpad": "1 GiB"})
    assert result.area_mm2 is None and "scratchpad" in result.method


def test_a_source_changes_nothing():
    program = registry.named("linreg-predict")
    chips = (chip_file.load("reed-1024x64", x) for x in ({}, {"parameters": {"source": "mine"}}))
    first, second = (registry.on_chip(program, "linreg-predict", x, None, None) for x in chips)
    assert first.params.depth == second.params.depth == 29


def test_a_processor_waits_for_its_network():
    fast, slow = (
        fa.accel.project("rotate", "h100-8", levels=8, changes={"network.latency": latency})
        for latency in ("1 us", "1 ms")
    )
    assert 1e-3 <= slow.seconds - fast.seconds + 2e-6 < 4e-3


def test_a_guessed_size_is_not_compared():
    text = command("project", "linreg-predict", "--chip", "reed-1024x64")
    (line,) = (line for line in text.splitlines() if line.startswith("time"))
    assert "guess" in line and "%" not in line


def test_a_sweep_gives_each_point_and_the_front(tmp_path):
    sweep = "project", "rotate", "--chip", "cinnamon-m", *SMALL
    sweep += "--set", "core.scratchpad=8KiB,64MiB,256MiB", "--set", "units.ntt.count=1,2"
    points = json.loads(command(*sweep, "--json", "--plot", tmp_path / "front.svg"))["points"]
    assert [("error" in point, point["pareto"]) for point in points] == [
        *[(True, False)] * 2,
        (False, True),
        *[(False, False)] * 3,
    ]
    alone = fa.accel.project("rotate", "cinnamon-m", levels=4, log_n=12, changes=points[3]["set"])
    assert (points[3]["seconds"], points[3]["area_mm2"]) == (alone.seconds, alone.area_mm2)
    assert "Pareto" in "".join(ElementTree.parse(tmp_path / "front.svg").getroot().itertext())
    rows = list(csv.DictReader(command(*sweep, "--csv").splitlines()))
    assert "too small" in rows[0]["error"] and float(rows[3]["seconds"]) == alone.seconds
    assert "failed" in command(*sweep)


@pytest.mark.parametrize(
    "settings, message",
    [
        (["core.scratchpd=1MiB"], "core.scratchpd is not a known key"),
        (["core.scratchpad=1MiB,2GHz"], "core.scratchpad is '2GHz', which is not"),
        (["units.ntt.count=1,-1"], "units.ntt.count is -1, which is impossible"),
        (["core.clock"], "lacks a key or a value"),
        ([f"units.{x}.count=1,2,3,4,5,6,7" for x in ("ntt", "add", "multiply")], "343 points"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    options = [part for setting in settings for part in ("--set", setting)]
    with pytest.raises(fa.FheError, match=message):
        command("project", "rotate", "--chip", "cinnamon-4", *options)


def test_a_saved_profile_is_projected_elsewhere(tmp_path, device):
    program = fa.compile(lambda x: x * x.rotate(1), [1.0, 2, 3])
    client = fa.Client(program.spec)
    files = {
        "program": program,
        "keys": client.evaluation_keys(),
        "input": client.encrypt([1, 2, 3]),
    }
    for name, each in files.items():
        fa.save(each, tmp_path / name)
    saved = tmp_path / "run.profile"
    command("eval", *(tmp_path / x for x in files), "--profile", saved, "--device", device)
    result = json.loads(command("project", saved, "--chip", "cinnamon-4", "--json"))
    measured, row = fa.load(saved).totals["convert"].seconds, result["kernels"]["convert"]
    assert measured > 0 and row["measured"] == pytest.approx(measured)
    assert row["speedup"] == pytest.approx(measured / row["projected"])
    assert repr(program.params) in result["parameters"]
    assert "the chip's own" in fa.accel.project(program, "cinnamon-4").parameters


@pytest.mark.slow
def test_a_calibrated_file_is_a_chip(tmp_path):
    command("calibrate", "--out", tmp_path / "here.toml", "--device", "cpu")
    assert "measured on cpu" in fa.accel.project("rotate", tmp_path / "here.toml").method
    with pytest.raises(fa.FheError, match="it exists"):
        command("calibrate", "--out", tmp_path / "here.toml")
