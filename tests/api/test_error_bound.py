"""A compiled program is within its stated error, or it raises and says where."""

import logging
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import fheaccel as fa
from fheaccel.api.verdict import culprits
from fheaccel.graph import ops
from fheaccel.support.errors import CompileError, InputError
from tests.helpers import stored_files
from tests.helpers.small_models import DEEP, Apply

LEVELLED = fa.Params.ckks(24, log_n=10, max_value=2**14, insecure=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(activation, inputs=4, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, outputs))


def clear(model, x):
    return model.eval()(torch.as_tensor(x)).detach().numpy()


def both_ways(program, device):
    client = fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client.evaluation_keys(), device)
    return program.simulate, lambda x: client.decrypt(server(client.encrypt(x)))


def count(program, kind):
    return sum(isinstance(step.node.operation, kind) for step in program.placement.steps)


def test_the_default_bound_is_a_share_of_the_usual_range():
    model, x = mlp(nn.ReLU), torch.randn(300, 4)
    program, expected = fa.compile(model, x, params=LEVELLED), clear(model, x)
    assert program.max_error == pytest.approx(0.005 * np.ptp(np.percentile(expected, [5, 95])))
    assert f"max error    {program.max_error:.2g}" in repr(program)
    assert np.abs(program.simulate(x) - expected).max() < program.max_error / 2
    assert fa.compile(lambda x: x * x, [3.0]).max_error == pytest.approx(0.045)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, lambda: nn.LayerNorm(16)])
def test_max_error_is_met_and_its_slack_is_spent(activation):
    model, x = mlp(activation), 3 * torch.randn(300, 4)
    costs = []
    for bound in 1e-4, 0.1:
        program = fa.compile(model, x[:200], max_error=bound)
        assert np.abs(program.simulate(x[200:]) - clear(model, x[200:])).max() < bound
        assert program.max_error == bound
        costs.append(program.needs().elapsed[-1] * program.params.slots)
    assert costs[1] < costs[0]


@pytest.mark.parametrize("model", [mlp(nn.GELU), mlp(nn.ReLU), lambda x: 1e6 * x * x])
def test_an_impossible_bound_is_refused_with_one_that_is_possible(model):
    x = torch.randn(32, 4)
    with pytest.raises(CompileError, match=r"calibration row \d+ errs by") as caught:
        fa.compile(model, x, max_error=1e-13)
    possible = float(str(caught.value).split()[-3])
    assert fa.compile(model, x, max_error=possible).max_error == possible


def table(rows):
    """Unix seconds, dollars, a rate and a constant."""
    return torch.tensor([1.7e9, 5e4, 0.05, 7]) + torch.randn(rows, 4).double() * torch.tensor(
        [3e7, 2e4, 0.01, 0]
    )


def test_columns_of_any_scale_work_unscaled(device):
    model, x = nn.Sequential(nn.BatchNorm1d(4, momentum=None), mlp(nn.ReLU)).double(), table(200)
    model(x)
    program = fa.compile(model, x[4:], params=LEVELLED)
    for run in both_ways(program, device):
        assert np.abs(run(x[:4]) - clear(model, x[:4])).max() < program.max_error
    scaling = program.spec.inputs[0].scaling
    assert (
        not (np.log2(scaling.spreads) % 1).any() and not (scaling.centres % scaling.spreads).any()
    )
    x[1, 2] = 9
    with pytest.raises(fa.RangeError, match="reaches 9 at sample 1, column 2") as caught:
        program.simulate(x[:4])
    assert caught.value.samples == [1]


def test_hidden_channels_of_any_scale_have_their_own_ranges(device):
    model, x = mlp(nn.ReLU).double(), torch.randn(100, 4).double()
    gains = 10 ** torch.linspace(-5, 0, 16).double()
    with torch.no_grad():
        model[0].weight *= gains[:, None]
        model[0].bias *= gains
        model[2].weight /= gains
    program = fa.compile(model, x[2:], params=LEVELLED)
    for run in both_ways(program, device):
        assert np.abs(run(x[:2]) - clear(model, x[:2])).max() < program.max_error < 0.01


def test_bad_calibration_values_are_named():
    model, x = mlp(nn.ReLU), torch.randn(64, 4)
    for value, message in (torch.nan, "NaN or infinity at"), (torch.inf, "NaN or infinity at"):
        x[5, 2] = value
        with pytest.raises(InputError, match=f"{message} row 5, column 2"):
            fa.compile(model, x)
        with pytest.raises(InputError, match="row 5, column 2"):
            fa.compile(lambda x: x * x, x)
    x[5, 2] = -9e7
    with pytest.raises(CompileError, match=r"row 5, column 2 holds -9e\+07.*; remove it"):
        fa.compile(model, x)


def test_one_calibration_row_serves_others_like_it():
    model, x = mlp(nn.ReLU), torch.randn(20, 4)
    program = fa.compile(model, x[:1])
    assert np.abs(program.simulate(x) - clear(model, x)).max() < 4 * program.max_error


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Softmax(-1), nn.Softmax(1)])
def test_the_client_takes_a_last_sigmoid_or_softmax(last, device):
    model, x = nn.Sequential(nn.Linear(4, 3), last), 4 * torch.randn(50, 5, 4)
    program = fa.compile(model, x, params=LEVELLED)
    assert not count(program, ops.Polynomial) and program.spec.guard is None
    certain = 1.9 * x.abs().max() * x[:2].sign()
    for run in both_ways(program, device):
        assert np.abs(run(certain) - clear(model, certain)).max() < 1e-5


def test_a_proved_range_needs_no_witness(device):
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.rand(3000, 2)
    model[0].weight.data, model[0].bias.data = torch.full((4, 2), 0.5), torch.zeros(4)
    program = fa.compile(model, x, params=LEVELLED)
    assert count(program, ops.Polynomial) == 1 and not count(program, ops.Watch)
    for run in both_ways(program, device):
        assert abs(run([[2.0, 2.0]]) - clear(model, [[2.0, 2.0]])).max() < program.max_error


def sum_of_all(activation):
    """Inputs of one sign take its hidden unit far beyond what random ones do."""
    model = nn.Sequential(nn.Linear(64, 4), activation, nn.Linear(4, 1))
    nn.init.constant_(model[0].weight, 0.125)
    return model


@pytest.mark.parametrize("params", [LEVELLED, DEEP], ids=["levelled", "bootstrapped"])
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ReLU(), nn.ReLU6(), nn.Tanh()], ids=str)
def test_a_hidden_value_is_right_until_it_raises(activation, params, device):
    model = nn.Sequential(sum_of_all(activation), nn.Tanh(), nn.Linear(1, 1))
    program, verdicts = fa.compile(model, torch.randn(300, 64), params=params), []
    for run in both_ways(program, device):
        for size in np.geomspace(0.3, 6, 10, dtype=np.float32):
            x = np.full((1, 64), size)
            try:
                assert np.abs(run(x) - clear(model, x)).max() < program.max_error
                verdicts.append("right")
            except fa.RangeError as error:
                assert error.samples == [0]
                verdicts.append("raised")
    assert verdicts[:10] == verdicts[10:] and {*verdicts} == {"right", "raised"}


def test_the_first_layer_at_fault_is_named_though_the_later_ones_blow_up(device):
    layers = nn.Linear(64, 64, bias=False), nn.ReLU(), sum_of_all(nn.ReLU()), nn.GELU()
    nn.init.eye_(layers[0].weight)
    model, x = nn.Sequential(*layers), torch.randn(300, 64) * (torch.rand(300, 64) < 0.1)
    for run in both_ways(fa.compile(model, x, params=DEEP), device):
        with pytest.raises(fa.RangeError, match=r"^at 2\.[01], sample 1 is outside") as caught:
            run(torch.stack([x[0], torch.full((64,), 3.0)]))
    assert pickle.loads(pickle.dumps(caught.value)).samples == [1]
    assert abs(caught.value.results[0] - clear(model, x[0])) < 0.01
    assert np.isnan(caught.value.results[1]).all()


def test_samples_that_share_a_ciphertext_are_told_apart_until_one_overflows(device):
    x = torch.randn(300, 8)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 2))
    program = fa.compile(model, x, params=LEVELLED, batch=4)
    assert program.placement.width == 4
    run = both_ways(program, device)[1]
    with pytest.raises(fa.RangeError, match="sample 2 is outside") as caught:
        run(x[:4] * torch.tensor([[1], [1], [0.01], [1]]))
    errors = np.abs(caught.value.results - clear(model, x[:4])).max(axis=1)
    assert caught.value.samples == [2] and (errors[[0, 1, 3]] < program.max_error).all()

    program = fa.compile(sum_of_all(nn.ReLU()), torch.randn(300, 64), params=LEVELLED, batch=4)
    batch = torch.randn(6, 64)
    batch[1] = 6
    with pytest.raises(
        fa.RangeError, match=r"sample 1 is .*, and samples 0, 2, 3 shared"
    ) as caught:
        both_ways(program, device)[1](batch)
    assert np.isfinite(caught.value.results[:, 0]).tolist() == [False] * 4 + [True] * 2


def test_culprits_cannot_be_told_if_the_first_alarm_is_everyone_s():
    alarms = np.array([[0, 1, 1], [1, 1, 1], [0, 0, 1], [0, 0, 1]], bool)
    assert culprits(alarms, 2, 2) == [1] and culprits(alarms, 1, 1) == [0, 1, 2, 3]
    assert culprits(alarms[:, 1:], 2, 2) is None


def test_a_comparison_raises_at_its_threshold(device):
    model, x = Apply(lambda x: (x > 0.25).float()), torch.linspace(-1, 1, 300)[:, None]
    for run in both_ways(fa.compile(model, x, params=DEEP), device):
        verdicts = set()
        for value in 0.25 + np.geomspace(1e-6, 1e-2, 13):
            try:
                verdicts.add(round(float(run([value])[0]), 2))
            except fa.RangeError:
                verdicts.add("raised")
        assert verdicts - {0.0} == {"raised", 1.0}


def test_a_function_s_bootstrap_is_watched(device):
    """The product with zero hides the damage from the result's own range."""

    def function(x):
        return ((x * x) ** 4).bootstrap() * np.array([1e-3, 1.0])

    params = fa.Params.ckks(6, log_n=10, bootstrap=True, insecure=True)
    program = fa.compile(function, np.array([[1.0, 1.0], [0.5, 0.5]]), params=params)
    for run in both_ways(program, device):
        assert np.allclose(run([1.1, 0.9]), [1e-3 * 1.1**8, 0.9**8], atol=program.max_error)
        with pytest.raises(fa.RangeError, match="at bootstrap"):
            run([2.0, 0.9])


def test_a_quiet_witness_shows_only_its_mask(device):
    program = fa.compile(sum_of_all(nn.ReLU()), torch.randn(300, 64), params=LEVELLED, batch=8)
    client = fa.Client(program.spec, insecure=True)
    results = fa.Server(program, client.evaluation_keys(), device)(
        client.encrypt(np.zeros((8, 64)))
    )
    ((outputs, (witness,)),) = results.samples
    shares = client.key.decrypt_slots(witness).real / program.spec.guard.threshold
    assert len(outputs) == 1 and 0.01 < shares.std() < 0.1


def test_a_server_says_once_that_an_old_program_has_no_witnesses(caplog):
    stored = stored_files.load_case(stored_files.ROOT / "1" / "function")
    with caplog.at_level(logging.WARNING, "fheaccel"):
        server = fa.Server(stored["program"], stored["keys"], "cpu")
        server(stored["input"]), server(stored["input"])
    assert sum("fheaccel.compile adds them" in line for line in caplog.messages) == 1
    assert stored["program"].max_error is None


def test_the_report_has_each_layer_s_share(tmp_path):
    layers = {"<b>first": nn.Linear(4, 16), "relu": nn.ReLU(), "last": nn.Linear(16, 2)}
    model, x = nn.Sequential(), torch.randn(100, 4)
    for name, layer in layers.items():
        model.add_module(name, layer)
    fa.save(fa.compile(model, x, params=DEEP, max_error=0), tmp_path / "program")
    report = (program := fa.load(tmp_path / "program")).report()
    found = {layer.name: layer for layer in report.layers}
    assert found["relu"].range == pytest.approx((0, clear(model[0], x).max()))
    assert [found[name].levels for name in layers] == [1, 13, 1]
    assert sum(layer.bootstraps for layer in report.layers) == program.bootstraps
    assert sum(layer.work for layer in report.layers) == pytest.approx(1)
    assert found["relu"].error > 0.9
    assert "<b>first" in repr(report) and "&lt;b&gt;first" in report._repr_html_()
    report.plot(tmp_path / "report.svg")
    assert "share of the error" in (tmp_path / "report.svg").read_text()


def test_a_confident_classifier_is_within_its_bound_between_the_classes():
    model, x = nn.Sequential(mlp(nn.ReLU, outputs=1), nn.Sigmoid()), torch.randn(400, 4)
    model[0][2].weight.data *= 100
    is_clear = np.abs(clear(model, x)[:, 0] - 0.5) > 0.499
    program, borderline = fa.compile(model, x[is_clear]), x[~is_clear]
    assert np.abs(program.simulate(borderline) - clear(model, borderline)).max() < program.max_error


def test_a_rare_class_does_not_shrink_the_bound_to_nothing():
    model, x = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), torch.randn(400, 4)
    model[0].weight.data, model[0].bias.data = torch.full((1, 4), 20.0), torch.tensor([-90.0])
    assert fa.compile(model, x).max_error == pytest.approx(5e-4, rel=1e-3)


@pytest.mark.parametrize("deep", [False, True], ids=["of an input", "after a ReLU"])
def test_a_comparison_is_never_on_the_wrong_side(deep):
    body = mlp(nn.ReLU, 1, 1) if deep else nn.Identity()
    middle, x = float(clear(body, [[0.3]])[0, 0]), torch.linspace(-1, 1, 200)[:, None]
    model = Apply(lambda body, x: (body(x) > middle).float(), body)
    near = (
        0.3
        + torch.logspace(-6, -1, 200).double()[:, None] * torch.tensor([-1, 1]).repeat(100)[:, None]
    )
    with pytest.raises(fa.RangeError, match="too near to be decided") as caught:
        fa.compile(model, x).simulate(near)
    errors = np.abs(caught.value.results - clear(model.double(), near))
    assert np.nanmax(errors) < 0.005 and np.isfinite(errors).sum() > 20


def test_a_comparison_of_whole_numbers_decides_ties():
    model, x = Apply(lambda x: torch.cat([x > 3, x >= 3], 1).float()), torch.arange(9.0)[:, None]
    assert np.abs(fa.compile(model, x).simulate(x) - clear(model, x)).max() < 0.005
