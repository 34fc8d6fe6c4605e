"""Which ATen operations are supported and how, and the cure for those that are not."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from scipy import special

from fheaccel.core.arrays import Reals
from fheaccel.nn import linear_ops, max_pooling
from fheaccel.nn.builder import Builder, MixesSamples, Operand, Unsupported, reals
from fheaccel.nn.network import Value, relu


def _add(build: Builder, left: Operand, right: Operand, alpha: float = 1) -> Value:
    return build.weighted_sum((left, 1), (right, alpha))


def _subtract(build: Builder, left: Operand, right: Operand, alpha: float = 1) -> Value:
    return build.weighted_sum((left, 1), (right, -alpha))


def _multiply(build: Builder, left: Operand, right: Operand) -> Value:
    if not isinstance(right, Value):
        return build.weighted_sum((left, right))
    if not isinstance(left, Value):
        return build.weighted_sum((right, left))
    return build.product(left, right)


def _divide(build: Builder, x: Operand, by: Operand, rounding_mode: str | None = None) -> Value:
    if isinstance(by, Value) or rounding_mode:
        raise Unsupported(_DIVISION)
    return build.weighted_sum((x, 1 / torch.from_numpy(reals(by))))


def _power(build: Builder, x: Operand, exponent: Operand) -> Operand:
    exponents = np.unique(-1.0 if isinstance(exponent, Value) else reals(exponent))
    if len(exponents) > 1 or exponents[0] < 0 or exponents[0] % 1:
        raise Unsupported("only one constant, whole, non-negative exponent makes a polynomial")
    assert isinstance(x, Value)

    @cache
    def power(degree: int) -> Value:
        if degree == 1:
            return x if x.shape == build.shape else build.weighted_sum((x, 1))
        half = 1 << (degree - 1).bit_length() - 1
        return build.product(power(half), power(degree - half))

    return power(int(exponents[0])) if exponents[0] else build.weighted_sum((x, 0), (1, 1))


def silu(x: Reals) -> Reals:
    return np.asarray(x * special.expit(x))


def _gelu(x: Reals) -> Reals:
    return np.asarray(x * special.ndtr(x))


def _gelu_by_tanh(x: Reals) -> Reals:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


def gelu(approximate: str = "none") -> Callable[[Reals], Reals]:
    return _gelu_by_tanh if approximate == "tanh" else _gelu


def _sigmoid(build: Builder, x: Value) -> Value:
    centred = build.activation(x, lambda values: np.tanh(values / 2) / 2)
    return build.weighted_sum((centred, 1), (0.5, 1))


def _dropout(build: Builder, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Unsupported(RANDOM)
    return x


def _cast(build: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    """The importer has already refused results that are not floating-point."""
    return x


def _slice(
    build: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    from_last = dim % (len(x.shape) + 1) - len(x.shape)
    stride = (step if from_last == -1 and len(x.shape) > 2 else 1, step if from_last == 0 else 1)
    return build.rearrange(x, dim, start, end, step, stride=stride)


def _reshape(build: Builder, x: Value, *args: Any) -> Value:
    if math.prod(build.shape) != x.size:
        raise MixesSamples
    return replace(x, shape=build.shape)


def alike(names: str, converter: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), converter)


CONVERTERS: dict[str, Callable[..., Any]] = {
    **alike("conv1d conv2d", linear_ops.convolution),
    **alike("matmul mm mv", linear_ops.matmul),
    "linear": linear_ops.linear,
    "addmm": linear_ops.addmm,
    "_native_batch_norm_legit_no_training": linear_ops.batch_norm,
    "avg_pool1d": partial(linear_ops.average_pool, 1),
    "avg_pool2d": partial(linear_ops.average_pool, 2),
    **alike("adaptive_avg_pool1d adaptive_avg_pool2d", linear_ops.adaptive_average_pool),
    **alike("max_pool1d max_pool1d_with_indices", partial(max_pooling.max_pool, 1)),
    **alike("max_pool2d max_pool2d_with_indices", partial(max_pooling.max_pool, 2)),
    **alike("adaptive_max_pool1d adaptive_max_pool2d", max_pooling.adaptive_max_pool),
    "mean": partial(linear_ops.reduction, True),
    "sum": partial(linear_ops.reduction, False),
    "add": _add,
    **alike("sub subtract", _subtract),
    "rsub": lambda build, x, other, alpha=1: _subtract(build, other, x, alpha),
    **alike("neg negative", lambda build, x: _multiply(build, x, -1)),
    **alike("mul multiply", _multiply),
    **alike("div divide true_divide", _divide),
    "pow": _power,
    "square": lambda build, x: build.product(x, x),
    "relu": lambda build, x: build.activation(x, relu),
    "silu": lambda build, x: build.activation(x, silu),
    "gelu": lambda build, x, approximate="none": build.activation(x, gelu(approximate)),
    "tanh": lambda build, x: build.activation(x, np.tanh),
    "sigmoid": _sigmoid,
    **alike("dropout feature_dropout alpha_dropout feature_alpha_dropout", _dropout),
    **alike("_to_copy alias clone contiguous detach to type_as", _cast),
    **alike("_unsafe_view flatten reshape squeeze unflatten unsqueeze view", _reshape),
    "slice": _slice,
    **alike(
        "cat channel_shuffle chunk concat concatenate constant_pad_nd copy expand expand_as fill "
        "flip index index_select masked_fill movedim narrow pad permute pixel_shuffle "
        "pixel_unshuffle repeat roll select select_scatter slice_scatter split split_with_sizes "
        "stack t transpose unbind upsample_nearest1d upsample_nearest2d",
        Builder.rearrange,
    ),
}

# Constants that take only their shape or type from the input.
FACTORIES = ("full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros")

RANDOM = "it is random even in evaluation mode; remove it, or pass training=self.training"
NOT_REAL = "its result is not a real number; keep to floating-point arithmetic"
ONLY_VALUES = "only its first result can be computed; do without the others, such as indices"
_DIVISION = "only true division by a constant is supported; multiply, or divide after decryption"

# The first fragment found in an operation's name picks its cure.
_CURES = {
    "max_pool": "use MaxPool1d, MaxPool2d or their adaptive forms",
    "softmax argmax": "return the logits, and apply it after decryption",
    "batch_norm": "it mixes the samples of a batch; use running statistics (track_running_stats)",
    "layer_norm group_norm instance_norm rms_norm": "use BatchNorm, and retrain",
    "elu hard mish softplus clamp": "use ReLU, SiLU, GELU, sigmoid, tanh or a polynomial",
    "conv_transpose upsample": "use nearest-neighbour upsampling and a convolution",
    "embedding": "look the embeddings up before encryption",
    "reciprocal": _DIVISION,
    "dropout bernoulli rand": RANDOM,
}


def cure(operation: str) -> str:
    for fragments, advice in _CURES.items():
        if any(fragment in operation for fragment in fragments.split()):
            return advice
    return "build it from supported layers, or apply it before encryption or after decryption"
