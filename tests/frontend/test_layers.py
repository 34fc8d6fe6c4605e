import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from fheaccel.frontend.modules import calibrated, to_graph
from fheaccel.graph.ops import Linear, Polynomial
from fheaccel.graph.source import Tuning
from fheaccel.support.errors import CompileError, InputError, ParameterError
from tests.helpers import small_models
from tests.helpers.graph_interpreter import apply_by_diagonals, depth, interpret

EXACT, APPROXIMATE = 1e-9, 2e-3
IMAGE = (4, 7, 9)


class Apply(small_models.Apply):
    def __init__(self, function, *parts):
        super().__init__(function, *parts)
        self.register_buffer("double_precision", torch.zeros((), dtype=torch.float64))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.margin = (outputs - inputs) // 2

    def forward(self, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.margin:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.margin, self.margin))
        y += x
        return F.relu(y)


def constant(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def with_weight(layer, weight):
    layer.weight.data = weight.reshape(layer.weight.shape)
    return layer


def check(model, *shapes, tolerance=EXACT, max_slots=32768, samples=3):
    """Lowers the model, and compares the graph with PyTorch on the calibration batch."""
    model = (model if isinstance(model, nn.Module) else Apply(model)).double().eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (layer.running_mean, *layer.parameters()):
                nn.init.normal_(tensor)
            nn.init.uniform_(layer.running_var, 0.5, 2)
    inputs = tuple(torch.randn(samples, *shape, dtype=torch.float64) for shape in shapes)
    graph = to_graph(model, inputs, max_slots)
    with torch.no_grad():
        expected = model(*(x.clone() for x in inputs))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for found, wanted in zip(interpret(graph, *inputs), expected, strict=True):
        assert found.shape == wanted.shape
        assert np.abs(found - wanted.numpy()).max() <= tolerance * max(wanted.abs().max(), 1)
    for matrix in matrices(graph):
        x = np.random.default_rng(0).normal(size=matrix.columns)
        assert matrix.offsets
        np.testing.assert_allclose(apply_by_diagonals(matrix, x), matrix.apply(x[None])[0], 0, 1e-9)
    assert max(node.slots for node in graph.nodes) <= max_slots
    return graph


def matrices(graph):
    return [node.operation.matrix for node in graph.nodes if isinstance(node.operation, Linear)]


def kinds(graph):
    return " ".join(type(node.operation).__name__ for node in graph.nodes)


def side_by_side(*layers):
    """One export for many layers, which saves time."""
    return Apply(lambda *parts: tuple(layer(parts[-1]) for layer in parts[:-1]), *layers)


@pytest.fixture(params=[32768, 64], ids=["one ciphertext", "several"])
def max_slots(request):
    return request.param


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(max_slots):
    layers = side_by_side(
        nn.Conv2d(4, 5, 3),
        nn.Conv2d(4, 3, 1, stride=2, bias=False),
        nn.Conv2d(4, 6, (2, 5), stride=(3, 2), padding=(0, 3), dilation=(2, 1), groups=2),
        nn.Conv2d(4, 8, 3, padding=1, groups=4),
        nn.Conv2d(4, 2, (4, 2), padding="same", dilation=(1, 3)),
        nn.Conv2d(4, 2, (7, 9), padding="valid"),
        nn.Conv2d(4, 2, 1, padding=5),
        nn.Conv2d(4, 2, 3, padding=2, padding_mode="reflect"),
        nn.Conv2d(4, 2, 3, padding=1, stride=2, padding_mode="replicate"),
        nn.Conv2d(4, 2, 2, padding="same", padding_mode="circular"),
    )
    assert depth(check(layers, IMAGE, max_slots=max_slots)) == 1


def test_one_dimensional_layers(max_slots):
    layers = side_by_side(
        nn.Sequential(nn.Conv1d(4, 6, 3, stride=2, padding=2, groups=2), nn.BatchNorm1d(6)),
        nn.AvgPool1d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveAvgPool1d(4),
        nn.Sequential(nn.Flatten(), nn.BatchNorm1d(84, affine=False)),
    )
    assert depth(check(layers, (4, 21), max_slots=max_slots)) == 1


def test_pooling(max_slots):
    layers = side_by_side(
        nn.AvgPool2d(2),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AvgPool2d(1 << 16, ceil_mode=True),  # As EfficientNet pools, but wider.
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d((4, 3), (3, 2), 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(3, 1, divisor_override=2),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AdaptiveAvgPool2d((10, 4)),
        Apply(lambda x: x.mean((2, 3))),
        Apply(lambda x: x.sum(1, keepdim=True)),
        Apply(lambda x: x.mean((-1, 1, 2))),
    )
    assert depth(check(layers, IMAGE, max_slots=max_slots)) == 1


def test_max_pooling(max_slots):
    layers = side_by_side(
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((4, 5), (3, 2), (1, 2), ceil_mode=True),
        nn.MaxPool2d(2, 1, 1, dilation=(2, 3)),
        nn.MaxPool2d(1, 2),
        nn.AdaptiveMaxPool2d((3, 1)),
        Apply(lambda x: F.max_pool2d(-10 - x, 2, padding=1)),  # Padding is not zero.
        Apply(lambda x: F.max_pool2d(x[:, 0], [3], ceil_mode=True, return_indices=True)[0]),
        Apply(lambda x: F.max_pool1d(x.flatten(2), 3, 2, 1)),
        Apply(lambda x: F.adaptive_max_pool1d(x[:, 0, 0], 2)),
        Apply(lambda x: F.max_pool3d(x[:, None], (2, 1, 3))),
    )
    check(layers, (2, 7, 9), tolerance=APPROXIMATE, max_slots=max_slots)


@pytest.mark.parametrize(("kernel", "levels"), [((1, 2), 32), (2, 49), (3, 85), (4, 86)])
def test_max_pooling_goes_before_its_relu_and_takes_a_relu_a_round(kernel, levels):
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(kernel, 4))
    graph = check(model, (16, 8, 8), tolerance=APPROXIMATE)
    assert depth(graph) == levels
    assert isinstance(graph.nodes[-1].operation, Polynomial) and graph.nodes[-1].name == "0"
    assert graph.nodes[-1].slots == 64


def test_max_pooling_tells_close_values_apart_unless_max_error_lets_it_save_levels():
    x = torch.linspace(-1, 1, 2048, dtype=torch.float64).pow(3).reshape(1, 1, 1, -1)
    x = torch.cat([x, 0 * x], dim=2)  # Differences from 1e-10 to 1.
    expected = F.max_pool2d(x, (2, 1)).numpy()
    source = calibrated(nn.MaxPool2d((2, 1)), x, 32768)
    for allowed, error, levels in (None, 3e-5, 18), ((2e-4,), 2e-4, 14):
        graph = source.graph(Tuning(allowed, spends_slack=True))
        assert np.abs(interpret(graph, x)[0] - expected).max() < error
        assert depth(graph) == levels


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[1] + x[:, :1, :1], "such as indices"),
        (lambda x: F.max_pool2d(x, 2, 1, 1, dilation=3), "only padding"),
    ],
)
def test_max_pooling_that_is_refused(function, message):
    with pytest.raises(CompileError, match=message):
        to_graph(Apply(function), torch.randn(3, 2, 2, 2))


def test_products_with_constant_matrices(max_slots):
    wide, tall, vector = constant(9, 3), constant(11, 7), constant(9)

    def products(dense, last, x):
        row = x[:, 0, 0]
        fused = torch.addmm(vector[:3], row, wide, beta=2, alpha=-3)
        return dense(x.flatten(1)), last(x), x @ wide, tall @ x, x @ vector, row.mm(wide), fused

    model = Apply(products, nn.Linear(252, 70), nn.Linear(9, 20, bias=False))
    assert depth(check(model, IMAGE, max_slots=max_slots)) == 1


def test_moving_elements(max_slots):
    token = constant(1, 1, 7, 9)

    def moves(x):
        first, second = x.chunk(2, 1)
        return (
            x[:, 1:, ::2, -5:-1:3],
            x[:, 2, :, 0],
            x[:, [3, 0, 0]],
            F.pad(x, (1, -2, 0, 3, 1, 1), value=0.7),
            torch.cat([second, token.expand(len(x), -1, -1, -1), x[:, :0], -first], 1),
            torch.stack([first, second], -1),
            x.permute(0, 3, 1, 2).reshape(len(x), -1),
            x.transpose(1, 2).contiguous().view(-1, 7, 36).unsqueeze(1),
            x.flip(2).roll(2, 3).repeat(1, 1, 2, 1),
            F.interpolate(F.pixel_shuffle(x, 2), scale_factor=2),
        )

    assert depth(check(moves, IMAGE, max_slots=max_slots)) == 1


def test_arithmetic(max_slots):
    gains, rows = constant(4, 1, 1), constant(7, 1)

    def arithmetic(x, y):
        return (
            1 - x / 3,
            (x.type_as(y) - rows.type_as(x)) * gains.exp(),
            torch.sub(x, y, alpha=2) + torch.ones_like(x) + x.new_full((9,), 2),
            x * y + x,
            x * y.mean((2, 3), keepdim=True),
            x * y.flip(3),
            x[:, :, :, :7] * x[:, :, :, :7].transpose(2, 3),
            x**0 + x**1 + x**3 - x.square(),
            x - x,
        )

    check(arithmetic, IMAGE, IMAGE, max_slots=max_slots)


def test_a_product_of_tensors_that_lie_differently(max_slots):
    model = Apply(lambda x, y: (x * y.view_as(x), x + y.view_as(x)))
    check(model, IMAGE, (252,), max_slots=max_slots)


@pytest.mark.parametrize(
    ("polynomial", "levels"),
    [
        (lambda x: x * x, 1),
        (lambda x: 0.125 * x**2 + 0.5 * x + 0.1, 1),
        (lambda x: 0.001 * x**2 + 0.5 * x + 0.1, 2),
        (lambda x: x**7, 3),
        (lambda x: x**32, 5),
    ],
)
def test_polynomials_take_few_levels(polynomial, levels):
    assert depth(check(polynomial, (5,))) == levels


@pytest.mark.parametrize("gain", [0.01, 1, 30])
def test_activations(gain):
    smooth = (nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid(), nn.Tanh())
    model = side_by_side(*smooth, nn.ReLU())
    x = gain * torch.linspace(-1, 1, 999, dtype=torch.float64)[None]
    errors = [
        np.abs(found - wanted.numpy()).max()
        for found, wanted in zip(
            interpret(to_graph(model, x), 1.9 * x), model(1.9 * x), strict=True
        )
    ]
    assert max(errors[:-1]) < 1e-4 * min(1, 2 * gain)
    assert errors[-1] < 2e-4 * gain


def test_activations_of_products_and_of_each_other(max_slots):
    def nested(x):
        gated = x * torch.sigmoid(x)
        return torch.tanh(gated * x), F.relu(100 * torch.sigmoid(x) - 49), F.gelu(F.relu(x) + x)

    check(nested, IMAGE, tolerance=APPROXIMATE, max_slots=max_slots)


def test_writes_in_place_reach_every_view():
    def in_place(x):
        x -= 0.5
        y = x * 2
        view = y[:, :2]
        y.relu_()
        y[:, 1] *= 3
        y[:, 3, 2:] = 1
        with torch.no_grad():
            return view + 1, F.silu(y.clone(), inplace=True), y.sigmoid_().tanh_()

    check(in_place, IMAGE, tolerance=APPROXIMATE)


def test_layers_that_do_nothing_cost_nothing():
    model = nn.Sequential(nn.Dropout2d(), nn.Identity(), nn.Flatten(), nn.Dropout(inplace=True))
    assert kinds(check(model, IMAGE)) == "Input"


def test_residual_network_takes_one_level_between_activations():
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    stem = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
    model = nn.Sequential(*stem, Block(8, 8), Block(8, 16), *head)
    graph = check(model, (3, 8, 8), tolerance=APPROXIMATE)
    block = "Linear Add Polynomial Linear {} Add Polynomial"
    assert kinds(graph) == (
        f"Input Linear Add Polynomial {block.format('Scale')} {block.format('Linear')} Linear Add"
    )
    assert depth(graph) == 5 * 14 + 1
    names = list(dict.fromkeys(node.name for node in graph.nodes[1:]))
    assert names[:6] == ["0", "2", "3.conv1", "3.relu", "3.conv2", "3.relu#2"]
    assert graph.nodes[-1].name == "7"
    # Nine taps for each channel, then 7 x 7 shifts for each plane of four multiplexed channels.
    diagonals = [len(matrix.offsets) for matrix in matrices(graph)]
    assert (diagonals[1], diagonals[4]) == (9 * 8, 49 * 4)
    assert max(len(matrix.factors) for matrix in matrices(graph)[:-1]) == 2
    polynomials = [node for node in graph.nodes if isinstance(node.operation, Polynomial)]
    assert [node.slots for node in polynomials] == [512, 512, 512, 256, 256]


def test_residual_network_in_several_ciphertexts():
    model = nn.Sequential(Block(4, 4), Block(4, 8), nn.Flatten(), nn.Linear(160, 3))
    assert depth(check(model, IMAGE, tolerance=APPROXIMATE, max_slots=128)) == 4 * 14 + 1


def test_an_image_larger_than_a_ciphertext_is_whole_channels_after_a_stride():
    model = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), Apply(torch.square), nn.Conv2d(4, 4, 3, 1, 1))
    graph = check(model, (1, 16, 16), max_slots=128)
    assert [len(port.nodes) for port in (*graph.inputs, *graph.outputs)] == [2, 2]
    # Two channels side by side in each: three rows of seven shifts between any two ciphertexts.
    assert [len(matrix.offsets) for matrix in matrices(graph)[-4:]] == [3 * 7] * 4


def test_a_matrix_is_the_same_in_bands(monkeypatch):
    monkeypatch.setattr("fheaccel.graph.matrix._BAND_ENTRIES", 500)
    dense = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(48, 20))
    check(side_by_side(nn.Conv2d(4, 5, 3, padding=1, padding_mode="reflect"), dense), IMAGE)


def test_empty_blocks_are_skipped():
    graph = check(nn.Conv2d(4, 4, 3, padding=1, groups=4), (4, 8, 8), max_slots=64)
    assert [len(matrix.offsets) for matrix in matrices(graph)] == [9] * 4


@pytest.mark.parametrize(
    ("layers", "count"),
    [
        (lambda: [nn.Conv2d(8, 8, 3), nn.AvgPool2d(2)], 1),
        (lambda: [nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)], 2),
        (lambda: [nn.Flatten(), nn.Linear(2048, 4), nn.Linear(4, 512)], 2),
        (lambda: [nn.Flatten(), nn.Linear(2048, 32), nn.Linear(32, 4)], 1),
    ],
)
def test_weighted_layers_merge_only_if_that_is_no_dearer(layers, count):
    assert len(matrices(check(nn.Sequential(*layers()), (8, 16, 16)))) == count


def test_zero_and_identity_weights(max_slots):
    layers = side_by_side(
        with_weight(nn.Linear(100, 100, bias=False), torch.eye(100)),
        with_weight(nn.Linear(100, 100), torch.zeros(100, 100)),
        with_weight(nn.Linear(100, 3, bias=False), torch.zeros(3, 100)),
        nn.Sequential(with_weight(nn.Linear(100, 300, bias=False), torch.zeros(30000)), nn.Tanh()),
        Apply(lambda x: 0 * x),
    )
    check(layers, (100,), max_slots=max_slots)


def test_a_dead_layer_leaves_room_for_the_error_of_the_one_before():
    model = Apply(lambda dense, x: F.relu(dense(F.relu(-1e6 * x * x))), nn.Linear(64, 8, False))
    x = torch.randn(50, 64)
    largest = 1e6 * float(x.square().max())
    assert np.abs(interpret(to_graph(model, x), x)[0]).max() < 1e-3 * largest


def test_calibration_on_one_sample_or_on_zeros():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU())
    check(model, (3,), tolerance=APPROXIMATE, samples=1)
    assert not interpret(to_graph(model, np.zeros((1, 3))), np.zeros((1, 3)))[0].any()


def test_ranges_come_from_every_chunk_of_the_calibration_batch():
    x = np.ones((40, 8192), np.uint8)
    x[-1, 5] = 200
    graph = to_graph(Apply(lambda x: x.sum(1)), x)
    assert graph.inputs[0].bound == 448  # Twice 200, rounded up.
    assert graph.outputs[0].bound == pytest.approx(14336)  # And 1.5 times 8,391.


def test_an_unused_input_keeps_its_port():
    graph = check(lambda x, y: y + 1, (2,), (3,))
    assert [port.shape for port in graph.inputs] == [(2,), (3,)]


def test_the_model_is_evaluated_as_in_eval_mode_and_left_unchanged():
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout())
    prune.l1_unstructured(model[0], "weight", 0.5)
    before, x = copy.deepcopy(model.state_dict()), torch.randn(4, 6)
    graph = to_graph(model, x.double().numpy())
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_allclose(interpret(graph, x)[0], model.eval()(x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.sum(),
        lambda x: x.flip(0),
        lambda x: x + x[:, 0],
        lambda x: torch.ones(2, 2, dtype=x.dtype) @ x,
        lambda x: x * torch.tensor([[1.0], [2.0]]),
    ],
)
def test_mixing_samples_is_refused(function):
    with pytest.raises(CompileError, match="mixes the samples"):
        to_graph(Apply(function), torch.randn(2, 2))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Apply(lambda x: x if x.sum() > 0 else -x), "to branch or to count"),
        (Apply(lambda x: x.view(1, -1)), "no dimension for the batch"),
        (nn.Linear(5, 2), "calibration data fits the model"),
        (with_weight(nn.Linear(3, 1), torch.full((3,), torch.nan)), "NaN"),
        (Apply(lambda x: x / 0), "infinite"),
        (Apply(lambda x: x + torch.randn(3)), "random"),
        (Apply(lambda x: (x, None)), "not a tensor computed from its input"),
        (Apply(lambda x: (1e100 * x) ** 4), "overflows"),
        (Apply(lambda x: torch.sin(1e6 * x.cumsum(1))), "sin.* reach .* too wide"),
        (torch.relu, "pass a torch.nn.Module"),
    ],
)
def test_models_that_cannot_be_compiled(model, message):
    with pytest.raises(CompileError, match=message):
        to_graph(model, torch.ones(4, 3))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (torch.zeros(0, 3), "empty"),
        ((), "empty"),
        (1.0, "batch dimension"),
        (np.array([[1, np.nan, 3]]), "NaN"),
        (torch.full((1, 3), torch.inf), "infinity"),
        ((torch.ones(2, 3), torch.ones(3, 3)), "same number"),
        (np.ones((2, 3), complex), "real numbers"),
        ([[1, 2], [3]], "real numbers"),
        (None, "real numbers"),
        ({"pixel_values": torch.ones(2, 3)}, "has 'pixel_values', and the model takes input"),
    ],
)
def test_unusable_calibration_data(calibration, message):
    with pytest.raises(InputError, match=message):
        to_graph(nn.Linear(3, 2), calibration)


def test_slots_must_number_a_power_of_two():
    with pytest.raises(ParameterError, match="power of two"):
        to_graph(nn.Linear(3, 2), torch.ones(1, 3), max_slots=1000)
