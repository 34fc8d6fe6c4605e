"""Random programs against NumPy, and modules against PyTorch (docs/reference/precision.md)."""

import itertools

import pytest

from tests.helpers.gpu import HAS_GPU, run_python, virtual_gpu
from tests.helpers.launcher import run_ranks
from tests.properties import campaign, programs, ranks
from tests.properties.running import Outcome, check_program

# Each once found a fault.
PROGRAM_SEEDS = [1, 39, 767, 5073, 20810, 21541]
MODULE_SEEDS = [19, 20, 77, 138]

when_asked_for = pytest.mark.skipif(
    not campaign.IS_ASKED_FOR, reason="a few seeds run in test_ranks.py and test_cuda.py"
)


def test_programs(device):
    if device == "cpu":
        tally = campaign.Tally("test_programs")
        seeds = campaign.seeds(sorted({*range(70), *PROGRAM_SEEDS}), 0.75, 1)
    else:
        tally = campaign.Tally("test_gpu")
        seeds = campaign.seeds(filter(programs.is_quick, range(0, 60, 3)), 0.05, 0.01)
    for seed in seeds:
        tally.attempt(seed, check_program, device)
    tally.close()


def test_modules(device):
    from tests.properties.modules import check_module

    tally = campaign.Tally("test_modules")
    for seed in campaign.seeds([0, 1, 3, 4, *MODULE_SEEDS], 0.12, 0.03):
        tally.attempt(seed, check_module, device)
    tally.close()


@when_asked_for
def test_ranks(device):
    tally = campaign.Tally("test_ranks")
    for size, run in itertools.groupby(campaign.seeds([], 0.08, 0.02), ranks.size_for):
        seeds = list(run)
        try:
            for outcome in run_ranks(size, ranks.check_on_ranks, device, seeds)[0]:
                tally.record(outcome)
        except AssertionError as error:
            tally.fail(ranks.seed_in(error) or seeds[0], error)
    tally.close()


@when_asked_for
@pytest.mark.gpu
def test_gpu():
    test = f"{__file__}::test_programs"
    print(run_python([] if HAS_GPU else virtual_gpu(), "-m", "pytest", "-qs", test))


def test_a_campaign_of_the_usual_size_fails_if_too_many_raise():
    tally = campaign.Tally("planted")
    for seed in range(76):
        tally.record(Outcome("program", raised=seed % 4 == 0))
    with pytest.raises(AssertionError, match="too many raised"):
        tally.close()
