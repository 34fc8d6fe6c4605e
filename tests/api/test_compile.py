"""Compiled programs: encrypted, simulated, and in PyTorch or NumPy."""

import cProfile

import numpy as np
import pytest
import torch
from torch import nn

import fheaccel as fa
from fheaccel.graph.ops import Bootstrap, Linear
from fheaccel.models import resnet
from fheaccel.support import errors


def small(depth, **options):
    return fa.Params.ckks(depth, **{"log_n": 10, "insecure": True, **options})


def run_encrypted(program, inputs, device):
    client = fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client.evaluation_keys(), device)
    return client.decrypt(server(client.encrypt(inputs)))


class Square(nn.Module):
    def forward(self, x):
        return 0.1 * x**2 + 0.5 * x + 0.1


def residual_network():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    blocks = resnet._Block(4, 4), resnet._Block(4, 8)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), *blocks, *head)


# The model, its input's shape, its parameters (None to choose), and its largest error.
MODELS = {
    "linear": (lambda: nn.Linear(300, 7), (300,), None, 1e-5),
    "polynomial": (
        lambda: nn.Sequential(nn.Conv2d(1, 3, 3, 2), Square(), nn.Flatten(), nn.Linear(48, 4)),
        (1, 9, 9),
        None,
        1e-5,
    ),
    "smooth": (
        lambda: nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Sigmoid()),
        (6,),
        small(8, bootstrap=True),
        1e-3,
    ),
    "several ciphertexts": (
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), Square(), nn.AvgPool2d(2)),
        (3, 16, 16),
        small(4),
        1e-5,
    ),
    "max pooling": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d((2, 3), 2, (0, 1))),
        (1, 20, 20),
        small(14, bootstrap=True),
        2e-3,
    ),
    "residual": (residual_network, (3, 8, 8), small(14, bootstrap=True), 1e-3),
}


def compiled(name):
    make, shape, params, _ = MODELS[name]
    torch.manual_seed(0)
    model, calibration = make().eval(), torch.randn(64, *shape)
    return (
        model,
        fa.compile(model, calibration, max_error=0, params=params),
        torch.randn(12, *shape),
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_pytorch_and_its_simulation(name, device):
    model, program, x = compiled(name)
    expected = model.double()(x.double()).detach().numpy()
    encrypted, simulated = run_encrypted(program, x, device), program.simulate(x)
    assert encrypted.shape == simulated.shape == expected.shape
    real_error, simulated_error = (np.abs(y - expected).max() for y in (encrypted, simulated))
    assert real_error < MODELS[name][3]
    assert real_error / 4 < simulated_error < 4 * real_error
    assert program.params.secure == (MODELS[name][2] is None)


def test_a_residual_network_bootstraps_once_for_each_relu_and_convolves_low():
    program = compiled("residual")[1]
    assert program.bootstraps == 5
    steps = program.placement.steps
    assert {step.level for step in steps if isinstance(step.node.operation, Linear)} == {0}
    for word in ("N = 2^10", "INSECURE", "levels", "bootstraps", "keys", "peak memory"):
        assert word in str(program)


def test_a_function_means_what_it_would_on_ciphertexts(device):
    weights = np.array([0.5, -1.0, 2.0, 0.0])

    def function(x, y):
        return (x * x + 0.5 * y - weights).rotate(1), (x * 1j + y).conjugate().rotate(-1)

    x, y = np.random.default_rng(0).uniform(-50, 50, (2, 5, 4))
    program = fa.compile(function, (x, y))
    first = np.pad((x * x + 0.5 * y - weights)[:, 1:], [(0, 0), (0, 1)])
    second = np.pad(y - 1j * x, [(0, 0), (1, 0)])
    for results in (run_encrypted(program, (x, y), device), program.simulate(x, y)):
        np.testing.assert_allclose(results[0], first, atol=1e-4)
        np.testing.assert_allclose(results[1], second, atol=1e-4)
    assert program.params.secure and program.bootstraps == 0


def logistic_map(x):
    for _ in range(12):
        x = x * (3 - x * 0.125)
    return x


def test_bootstraps_are_placed_and_bounded_for_a_deep_function(device):
    x = np.linspace(4, 20, 32)
    program = fa.compile(logistic_map, x, params=small(6, bootstrap=True))
    assert program.bootstraps == 3
    steps = [s.node.operation for s in program.placement.steps]
    assert all(16 < step.bound < 50 for step in steps if isinstance(step, Bootstrap))
    real_error = np.abs(run_encrypted(program, x, device) - logistic_map(x)).max()
    assert real_error < 1e-4
    assert real_error / 4 < np.abs(program.simulate(x) - logistic_map(x)).max() < 4 * real_error


def test_a_functions_own_bootstrap_is_kept(device):
    def function(x):
        return (x * x).bootstrap(bound=4) * x

    program = fa.compile(function, [2.0, -1.0], params=small(2, bootstrap=True))
    assert program.bootstraps == 1
    np.testing.assert_allclose(run_encrypted(program, [[1.5, 1]], device), [[3.375, 1]], atol=1e-4)


@pytest.mark.parametrize("bound", [1.0, 1e12])
def test_a_functions_own_bootstrap_is_bounded_by_calibration(device, bound):
    x = np.array([[1000.0, 1500, 2000]])
    params = small(2, bootstrap=True, max_value=4096)
    program = fa.compile(lambda x: x.bootstrap(bound), x, params=params)
    np.testing.assert_allclose(run_encrypted(program, x, device), x, atol=0.02)


def test_examples_are_several_arguments_only_where_they_can_be():
    x = [1.0, 2.0]
    for function, examples, inputs in [
        (lambda x, y=None: x * y, (x, x), (x, x)),
        (lambda x, y: x * y, [x, x], (x, x)),
        (lambda x, **options: x * x, x, (x,)),
        (lambda *xs: xs[0] ** 2, tuple(x), (x,)),
    ]:
        result = fa.compile(function, examples).simulate(*inputs)
        np.testing.assert_allclose(result, [1, 4], atol=1e-6)


def test_a_wide_graph_is_placed():
    def function(x):
        branches = [x * (0.5 + i / 100) for i in range(12)]
        for _ in range(5):
            branches = [a * b for a, b in zip(branches, branches[1:] + branches[:1], strict=True)]
        return sum(branches)

    x = np.linspace(1, 1.8, 8)
    program = fa.compile(function, x, params=small(3, bootstrap=True))
    assert program.bootstraps == 12
    np.testing.assert_allclose(program.simulate(x), function(x), atol=1e-3)


def test_an_input_out_of_range_is_named_in_simulation_and_noticed_at_decryption(device):
    model = nn.Sequential(nn.Linear(64, 1, bias=False), nn.ReLU())
    nn.init.ones_(model[0].weight)
    program = fa.compile(model, torch.eye(64), params=small(14))
    x = np.stack([np.eye(64)[0], np.ones(64)])
    with pytest.raises(errors.RangeError, match=r"at 1, sample 1 .* calibration"):
        program.simulate(x)
    with pytest.raises(errors.RangeError, match="blown up"):
        run_encrypted(program, x, device)


@pytest.fixture(scope="module")
def cube():
    program = fa.compile(lambda x: x**3, np.ones((2, 4)))
    client = fa.Client(program.spec)
    return program, client, fa.Server(program, client.evaluation_keys(), "cpu")


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((1, 5)), r"compiled for \(batch, 4\)"),
        (1.0, r"compiled for \(batch, 4\)"),
        (np.full((1, 4), np.nan), "NaN"),
        (np.full((1, 4), 255), "too large for the calibrated range"),
        (np.ones((1, 4)) * 1j, "complex"),
        (np.ones((0, 4)), "empty"),
    ],
)
def test_bad_inputs_are_refused(cube, x, message):
    program, client, _ = cube
    for use in (program.simulate, client.encrypt):
        with pytest.raises(fa.FheError, match=message):
            use(x)


def abs_square(x):
    return x * x.conjugate()


def test_parties_notice_what_is_not_theirs(cube):
    program, client, server = cube
    x, stranger = np.ones((1, 4)), fa.Client(program.spec)
    other = fa.compile(lambda x: (x**3).conjugate(), x)
    misuses = {
        "different secret keys": lambda: server(stranger.encrypt(x)),
        "results and this client": lambda: stranger.decrypt(server(client.encrypt(x))),
        "another program": lambda: server(fa.Client(other.spec).encrypt(x)),
        "give them to the server": lambda: client.decrypt(client.encrypt(x)),
        "decrypt them": lambda: server(server(client.encrypt(x))),
        "client.encrypt": lambda: server(x),
        "the keys lack": lambda: fa.Server(other, client.evaluation_keys()),
        "different parameters": lambda: fa.Server(
            program, fa.SecretKey(small(1)).evaluation_keys()
        ),
        "give them to its Server": lambda: fa.Context(client.evaluation_keys()),
        "insecure=True": lambda: fa.Client(fa.compile(abs_square, x, params=small(1)).spec),
        "program.spec": lambda: fa.Client(program),
    }
    for message, misuse in misuses.items():
        with pytest.raises(fa.FheError, match=message):
            misuse()


def test_a_second_run_allocates_nothing():
    _, program, x = compiled("polynomial")
    client = fa.Client(program.spec)
    server = fa.Server(program, client.evaluation_keys(), "cpu")
    reserved = set()
    for _ in range(4):
        server(client.encrypt(x))
        reserved.add(server.evaluator.ring.reserved_bytes)
    assert len(reserved) == 1


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: round(x), {}, "failed on ciphertexts"),
        (lambda x, y: x, {}, "an example for each argument"),
        (lambda x: 1.0, {}, "must return ciphertexts"),
        (lambda x: x**8, {"params": small(2)}, "no levels left"),
        (lambda x: x * 100, {"params": small(2)}, "raise max_value"),
        (lambda x: x * 1e30, {}, "scale the data down"),
        (lambda x: x.bootstrap(), {"params": small(2)}, "bootstrap=True"),
        ("resnet", {}, "cannot compile str"),
        (nn.BatchNorm1d(4, track_running_stats=False), {}, "mixes the samples"),
    ],
)
def test_what_cannot_compile_says_why(function, options, message):
    with pytest.raises(errors.CompileError, match=message):
        fa.compile(function, np.ones((2, 4), np.float32), **options)


def test_progress_must_be_a_function():
    program = fa.compile(lambda x: x * x, [1.0], params=small(1))
    client = fa.Client(program.spec, insecure=True)
    with pytest.raises(errors.InputError, match="progress is True; give a function"):
        client.evaluation_keys(progress=True)
    with pytest.raises(errors.InputError, match="progress is True; give a function"):
        fa.Server(program, client.evaluation_keys())(client.encrypt([1.0]), progress=True)


def test_a_frames_columns_are_matched_by_name(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"area": [50.0, 80.0], "age": [3.0, 40.0], "lift": [1.0, 0.0]})
    model = nn.Linear(3, 1).double()
    expected = model(torch.tensor(frame.to_numpy())).detach().numpy()
    fa.save(fa.compile(model, frame), tmp_path / "program")
    program = fa.load(tmp_path / "program")
    shuffled = frame[["lift", "area", "age"]].assign(note="text")
    for given in shuffled, frame.to_numpy(), pandas.DataFrame(frame.to_numpy()):
        np.testing.assert_allclose(program.simulate(given), expected, atol=1e-3)
    np.testing.assert_allclose(program.simulate(shuffled.iloc[1]), expected[1], atol=1e-3)
    client = fa.Client(program.spec)
    results = fa.Server(program, client.evaluation_keys())(client.encrypt(shuffled))
    np.testing.assert_allclose(client.decrypt(results), expected, atol=1e-3)
    with pytest.raises(fa.FheError, match="no column 'age'"):
        client.encrypt(frame.rename(columns={"age": "Age"}))
    with pytest.raises(fa.FheError, match="2 columns are named 'age'"):
        client.encrypt(frame.rename(columns={"lift": "age"}))


def test_more_samples_than_fit_are_refused_before_any_is_encrypted(monkeypatch):
    client = fa.Client(fa.compile(lambda x: x * x, [1.0]).spec)
    monkeypatch.delattr(fa.SecretKey, "encrypt_slots")
    with pytest.raises(fa.FheError, match=r"10,000,000 samples would take .* --batch"):
        client.encrypt(np.ones((10**7, 1)))


def test_the_work_of_compiling_a_sum_grows_with_its_terms():
    def calls(count):
        profiler = cProfile.Profile()
        profiler.runcall(fa.compile, lambda x: sum([x * i for i in range(count)]), [1e-3])
        return sum(entry.callcount for entry in profiler.getstats())

    assert calls(800) < 5 * calls(200)
