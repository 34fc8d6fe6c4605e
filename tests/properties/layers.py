"""A random module of docs/reference/layers.md for each seed, and its stated precision."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fheaccel as fa
from tests.properties.network import Network, Step
from tests.properties.reference import Declared

_MOST_ELEMENTS = 700
_ACTIVATIONS = ["nn.ReLU()", "nn.ReLU()", "nn.SiLU()", "nn.GELU()", "nn.Tanh()", "nn.Sigmoid()"]
_STEEPEST = 1.13  # Of any activation.


def _candidate(rng, tensors, pools):
    """It may not fit the shapes, which PyTorch then says."""
    at = len(tensors) - 1 if rng.random() < 0.85 else rng.randrange(len(tensors))
    shape, pick, count = tensors[at].shape[1:], rng.choice, rng.randint
    channels, axes, axis = shape[0], len(shape) - 1, count(1, len(shape))
    alike = [i for i, t in enumerate(tensors) if t.shape[1:] == shape]
    groups = pick([g for g in (1, 1, 2, 3, channels) if channels % g == 0])

    def sizes(least, most):
        return tuple(count(least, most) for _ in range(axes))

    mode = pick(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
    spatial = [
        f"nn.Conv{axes}d({channels}, {groups * count(1, 4)}, {sizes(1, 3)}, {sizes(1, 3)}, "
        f"{sizes(0, 2)}, {sizes(1, 2)}, {groups}, {pick([True, False])}, {mode!r})",
        f"nn.Conv{axes}d({channels}, {channels}, 3, padding=1)",
        f"nn.Conv{axes}d({channels}, {count(1, 8)}, 3, {count(1, 2)}, 1)",
        f"nn.AvgPool{axes}d({sizes(2, 3)}, {sizes(1, 3)}, {count(0, 1)}, {pick([True, False])}, "
        f"{pick([True, False])})",
        f"nn.AdaptiveAvgPool{axes}d({sizes(1, 4)})",
        "lambda x: F.interpolate(x, scale_factor=2)",
        f"lambda x: x.{pick(['mean', 'sum'])}({axis}, {pick([True, False])})",
    ]
    anywhere = [
        *[f"nn.Linear({shape[-1]}, {pick([1, count(2, 12), count(2, 600)])})"] * 2,
        f"nn.BatchNorm{max(axes, 1)}d({channels})",
        f"lambda x: x * {pick([0, 1, -1, 3, 0.001, 0.37, 50])} + {pick([0, 0.1, -2])}",
        f"lambda x: F.pad(x, ({count(-1, 2)}, {count(0, 3)}), value={pick([0, 0.5])})",
        f"lambda x: x[:, {count(0, 1)}::{count(1, 3)}]",
        f"lambda x: x.{pick([f'flip({axis})', f'roll({count(-3, 3)}, {axis})'])}",
        f"lambda x: x.transpose({axis}, -1)",
    ]
    joins = ["x + y", "x + y", "x - y", f"torch.cat([x, y], {axis})"]
    steps = [
        (6, Step("affine", pick(spatial * 2 * (axes > 0) + anywhere), (at,))),
        (1.5, Step("affine", f"lambda x, y: {pick(joins)}", (at, pick(alike)))),
        (1.5, Step("product", "lambda x, y: x * y", (at, pick(alike)))),
        (1.5, Step("activation", pick(_ACTIVATIONS), (at,))),
        (1, Step("view", pick(["nn.Flatten()", "nn.Flatten()", "nn.Dropout()"]), (at,))),
    ]
    if pools and axes:
        window = pick([(2, 2), (1, 3), (3, 1), (1, 2)])[-axes:]
        options = f"{window}, {sizes(1, 2)}, {count(0, 1)}, ceil_mode={pick([True, False])}"
        steps.append((5, Step("maximum", f"nn.MaxPool{axes}d({options})", (at,))))
    weights, choices = zip(*steps, strict=True)
    return rng.choices(choices, weights)[0]


def _activations(steps):
    """A maximum takes up to two rounds."""
    return sum({"activation": 1, "maximum": 2}.get(step.kind, 0) for step in steps)


def _randomise(rng, layer):
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        for tensor in (layer.running_mean, *layer.parameters()):
            tensor.normal_()
        layer.running_var.uniform_(0.2, 3)
    elif hasattr(layer, "weight") and rng.random() < 0.25:
        flat = layer.weight.view(len(layer.weight), -1)
        sparse = flat * (torch.rand(flat.shape) < 0.1)
        flat.copy_(rng.choice([0 * flat, torch.eye(*flat.shape), sparse, 4 * flat]))


@torch.no_grad()
def generate(seed):
    """The module and its calibration batch."""
    rng, network = random.Random(f"module {seed}"), Network()
    torch.manual_seed(seed)
    count = rng.randint
    shapes = [count(1, 600)], [count(1, 6), count(1, 40)], [count(1, 4), count(1, 12), count(1, 12)]
    batch = torch.randn(count(1, 6), *rng.choices(shapes, [1, 1, 3])[0], dtype=torch.float64)
    tensors, wanted = [batch * rng.choice([1, 1, 1, 0.01, 5])], count(1, 8)
    while len(network.steps) < wanted:
        step = _candidate(rng, tensors, pools=seed % 8 == 7)
        function = eval(step.source, {"nn": nn, "F": F, "torch": torch})
        if isinstance(function, nn.Module):
            _randomise(rng, function.double().eval())
        operands = [tensors[i] for i in step.inputs]
        try:
            y = function(*operands)
        except (RuntimeError, ValueError):
            continue
        activations = _activations([*network.steps, step])
        is_in_reach = step.kind != "activation" or operands[0].abs().max() < 30
        if 0 < y[0].numel() <= _MOST_ELEMENTS and activations <= 2 and is_in_reach:
            network.add(step, function)
            tensors.append(y)
    network.outputs = [wanted, *rng.choices(range(wanted + 1), k=rng.random() < 0.3)]
    return network.eval(), tensors[0]


def _gains(function, operands, index):
    """The magnitudes of an affine function's weights on one of its operands."""
    size = operands[index][0].numel()
    probes = [torch.zeros(size + 1, *x.shape[1:], dtype=x.dtype) for x in operands]
    probes[index].view(size + 1, size)[1:] = torch.eye(size)
    images = function(*probes).flatten(1)
    return (images[1:] - images[0]).abs()


@torch.no_grad()
def stated_errors(network, batch, program, samples):
    params, tensors = program.params, network.tensors(batch)
    declared = Declared(params.log_n, params.depth, params.bootstrap, params.scale_bits)
    noise = 32 * float(declared.step_error(params.slots, np.ones(1))[0])
    if program.bootstraps:
        noise += float(declared.bootstrap_error(np.ones(1), 1.0)[0])
    sums = {}  # Of the magnitudes of an affine layer's terms, which may merge with earlier ones.
    ranges = [2 * float(batch.abs().max())]
    errors = [torch.full_like(batch.flatten(1), noise * ranges[0])]
    for index, (step, y) in enumerate(zip(network.steps, tensors[1:], strict=True)):
        operands, spans = [tensors[i] for i in step.inputs], [ranges[i] for i in step.inputs]
        before = [errors[i] + noise * ranges[i] for i in step.inputs]
        if step.kind == "affine":
            gains = [_gains(network.function(index), operands, i) for i in range(len(operands))]
            error = sum(e @ gain for e, gain in zip(before, gains, strict=True))
            sizes = [sums[i] if i in sums else tensors[i].flatten(1).abs() for i in step.inputs]
            sums[index + 1] = sum(size @ gain for size, gain in zip(sizes, gains, strict=True))
            least = sums[index + 1] / 256
            span = 3 * float(torch.maximum(y.flatten(1).abs() + error, least).max())
            span = span if y.any() else max(span, 1.0)
        elif step.kind == "product":
            (a, b), (u, v) = before, (x.flatten(1).abs() for x in operands)
            error, span = a * v + b * u + a * b, spans[0] * spans[1]
        elif step.kind == "maximum":
            error = network.function(index)(before[0].view(operands[0].shape)).flatten(1)
            error, span = error + 2 * (2e-5 + 32 * noise) * 3 * spans[0], spans[0]
        else:
            error, span = before[0], spans[0]
        if step.kind == "activation":
            own = 8e-5 * span if "ReLU" in step.source else 1e-4
            error = _STEEPEST * error + own + 32 * noise * span
        errors.append(error + noise * span)
        ranges.append(span)
    return [errors[i].view(tensors[i].shape)[:samples].numpy() for i in network.outputs]


def params(rng, network, may_be_large):
    activations = _activations(network.steps)
    options = {"log_n": 10, "insecure": True, "max_value": 4096, "digits": rng.randint(2, 6)}
    options["scale_bits"] = rng.choice([35, 40, 40, 45, 50])
    if rng.random() < (0.7 if activations else 0.2):
        return fa.Params.ckks(14 if activations else rng.randint(1, 3), bootstrap=True, **options)
    if may_be_large and not activations and len(network.steps) < 4 and rng.random() < 0.5:
        return None
    return fa.Params.ckks(18 * activations + 3 * len(network.steps), **options)
