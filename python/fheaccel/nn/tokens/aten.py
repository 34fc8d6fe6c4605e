"""The ATen operations that a model of tokens may use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from fheaccel.core.arrays import Array, Reals
from fheaccel.nn import aten as flat
from fheaccel.nn.aten import alike
from fheaccel.nn.builder import Unsupported, reals
from fheaccel.nn.network import relu
from fheaccel.nn.tokens import network as layers
from fheaccel.nn.tokens import views
from fheaccel.nn.tokens.network import Network, Term
from fheaccel.nn.tokens.views import Pairs, Rows

View: TypeAlias = Rows | Pairs


@dataclass(frozen=True)
class Call:
    network: Network
    name: str
    target: Callable[..., Any]
    probe: Array | None  # The mask that constants are computed from.

    def add(self, operation: layers.Operation, *terms: Term) -> Term:
        return self.network.add(operation, terms, self.name)


def _rows(x: Any) -> Rows:
    if not isinstance(x, Rows):
        raise Unsupported("attention's scores can only be scaled, masked, normalised and applied")
    return x


def _constant(x: Any) -> Reals:
    if isinstance(x, View):
        raise Unsupported("its weights depend on the input; make them parameters or constants")
    return reals(x)


def _rearrange(call: Call, x: View, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(argument, View) for argument in args):
        raise Unsupported(views.MIXES_TOKENS)
    moved = call.target(torch.from_numpy(np.array(x.labels, order="C")), *args, **kwargs)
    if isinstance(moved, torch.Tensor):
        return replace(x, labels=moved.numpy())
    return [replace(x, labels=part.numpy()) for part in moved]


def _dense(call: Call, x: Rows, matrix: Reals, bias: Any = None) -> Rows:
    term, rows = _rows(x).along_last()
    outputs, inputs = len(matrix), term.weight.shape[-1]
    if term.is_dense and outputs * inputs > term.width * (outputs + inputs):
        term = call.add(layers.Sum(), term)  # The two factors are smaller than their product.
    term = term.then(matrix, call.name)
    return views.whole_rows(term if bias is None else term.shifted(_constant(bias)), rows)


def _linear(call: Call, x: Rows, weight: Any, bias: Any = None) -> Rows:
    return _dense(call, x, _constant(weight), bias)


def _matmul(call: Call, left: Any, right: Any) -> View:
    if isinstance(left, Pairs):
        return views.mix(left, _rows(right), call.network, call.name)
    if not isinstance(left, Rows):
        raise Unsupported(views.MIXES_TOKENS)
    if isinstance(right, View):
        key = replace(_rows(right), labels=right.labels.swapaxes(-1, -2))
        return views.pair_up(left, key, call.network, call.name)
    if right.ndim != 2:
        raise Unsupported("its constant must be one matrix")
    return _dense(call, left, _constant(right).T)


def _add_product(call: Call, addend: Any, x: Any, y: Any, beta: float = 1, alpha: float = 1) -> Any:
    product = _matmul(call, x, y) if alpha == 1 else _multiply(call, _matmul(call, x, y), alpha)
    return _add(call, product, addend, beta) if beta else product


def _attention(
    call: Call,
    query: Rows,
    key: Rows,
    value: Rows,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Rows:
    if dropout_p:
        raise Unsupported(flat.RANDOM)
    if enable_gqa and query.labels.shape[-3] != key.labels.shape[-3]:
        raise Unsupported("its heads share keys; expand the keys and values to all the heads")
    pairs = views.pair_up(_rows(query), _rows(key), call.network, call.name)
    if is_causal:
        attn_mask = torch.ones(pairs.labels.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        pairs = _mask(call, pairs, attn_mask)
    factor = 1 / math.sqrt(query.labels.shape[-1]) if scale is None else scale
    weights = replace(pairs, query=pairs.query.scaled(factor), softmax=True)
    return views.mix(weights, _rows(value), call.network, call.name)


def _mask(call: Call, pairs: Pairs, mask: Any) -> Pairs:
    if not isinstance(mask, torch.Tensor):
        raise Unsupported("only a mask of the padding can be added to attention's scores")
    plain = mask if mask.dtype == torch.bool else mask.double()
    return views.masked(pairs, plain.numpy(), call.probe, call.network)


def _masked_fill(call: Call, x: View, mask: torch.Tensor, value: float) -> Pairs:
    if not isinstance(x, Pairs) or not (isinstance(value, float | int) and value <= views.HIDDEN):
        raise Unsupported("only attention's scores can be masked, and only with a very low value")
    return _mask(call, x, torch.where(mask, value, 0.0))


def _softmax(call: Call, x: View, dim: int, *args: Any, **kwargs: Any) -> View:
    if isinstance(x, Pairs):
        others = np.moveaxis(x.labels, dim, -1)
        count = call.network.count
        if x.softmax or not np.array_equal(others, others[..., :1] // count * count + range(count)):
            raise Unsupported("a softmax of scores must run over all the keys")
        return replace(x, softmax=True, name=call.name)
    term, rows = replace(x, labels=np.moveaxis(x.labels, dim, -1)).along_last()
    centred = term.then(np.eye(term.width) - 1 / term.width, term.name)
    result = views.whole_rows(call.add(layers.Softmax(), centred), rows)
    return replace(result, labels=np.moveaxis(result.labels, -1, dim))


def _normalise(
    centred: bool,
    call: Call,
    x: Rows,
    shape: Sequence[int],
    weight: Any = None,
    *rest: Any,
    **options: Any,
) -> Rows:
    if len(shape) != 1:
        raise Unsupported("it must normalise over the last dimension alone")
    names = ("bias", "eps") if centred else ("eps",)
    options |= zip(names, rest, strict=False)
    epsilon = options.get("eps", 1e-5 if centred else None)
    epsilon = torch.finfo().eps if epsilon is None else epsilon
    term, rows = _rows(x).along_last()
    term = call.add(layers.Normalise(epsilon, centred), term)
    term = term if weight is None else term.scaled(_constant(weight))
    bias = options.get("bias")
    return views.whole_rows(term if bias is None else term.shifted(_constant(bias)), rows)


def _add(call: Call, left: Any, right: Any, alpha: float = 1) -> View:
    right = right if alpha == 1 else _multiply(call, right, alpha)
    x, y = (left, right) if isinstance(left, View) else (right, left)
    if isinstance(x, Pairs):
        return _mask(call, x, y.double() if isinstance(y, torch.Tensor) else y)
    if isinstance(y, View):
        *terms, labels = views.aligned(x, _rows(y))
        return Rows(call.add(layers.Sum(), *terms), labels)
    x, constant = views.with_constant(x, _constant(y), call.network)
    return replace(x, term=x.term.shifted(constant))


def _multiply(call: Call, left: Any, right: Any) -> Any:
    x, y = (left, right) if isinstance(left, View) else (right, left)
    if not isinstance(x, View):
        return left * right
    if isinstance(y, View):
        *terms, labels = views.aligned(_rows(x), _rows(y))
        return Rows(call.add(layers.Product(), *terms), labels)
    if isinstance(x, Pairs) and not x.softmax and _constant(y).size == 1 and _constant(y) > 0:
        return replace(x, query=x.query.scaled(_constant(y).item()))
    x, gain = views.with_constant(_rows(x), _constant(y), call.network)
    if len(gain) > 1:
        raise Unsupported("its factor differs between tokens, as in rotary embeddings")
    return replace(x, term=x.term.scaled(gain[0]))


def _divide(call: Call, x: Any, by: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        raise Unsupported("only true division is supported")
    return _multiply(call, x, _power(call, by, -1) if isinstance(by, View) else 1 / _constant(by))


def _power(call: Call, x: Any, exponent: Any) -> Any:
    exponent = _constant(exponent).tolist()
    if exponent in (-1, -0.5):
        return _elementwise(call, x, layers.InversePower(-exponent))
    if exponent in (0.5, 2, 3, 4):
        return _multiply(call, x, _power(call, x, exponent - 1))
    if exponent != 1:
        raise Unsupported("its exponent must be -1, -0.5, 0.5, or a whole number up to 4")
    return x


def _elementwise(call: Call, x: Rows, operation: layers.Operation) -> Rows:
    term, _, labels = views.aligned(_rows(x), x)
    return Rows(call.add(operation, term), labels)


def _activation(function: Callable[[Reals], Reals], call: Call, x: Rows) -> Rows:
    return _elementwise(call, x, layers.Activation(function))


def _sigmoid(call: Call, x: Rows) -> View:
    half = _multiply(call, _activation(np.tanh, call, _multiply(call, x, 0.5)), 0.5)
    return _add(call, half, 0.5)


def _reduce(
    is_mean: bool, call: Call, x: Rows, dim: Sequence[int] = (), keepdim: bool = False, **_: Any
) -> Rows:
    if not dim or len(dim) != 1:
        raise Unsupported("it must reduce one dimension: the features, or the tokens")
    moved = replace(_rows(x), labels=np.moveaxis(x.labels, dim[0], -1))
    rows, length, count = moved.rows, moved.labels.shape[-1], call.network.count
    gain = 1 / length if is_mean else 1.0
    if length == 1:
        total = moved
    elif (rows == rows[..., :1]).all():
        total = _dense(call, moved, np.full((1, length), gain))
    elif np.array_equal(moved.labels - moved.labels[..., :1], (rows % count) * x.term.width) and (
        length == count
    ):
        total = Rows(call.add(layers.SumTokens(), x.term.scaled(gain)), moved.labels[..., :1])
    else:
        raise Unsupported(views.MIXES_TOKENS)
    labels = np.moveaxis(total.labels, -1, dim[0]) if keepdim else total.labels[..., 0]
    return replace(total, labels=labels)


def _dropout(call: Call, x: View, p: float, train: bool) -> View:
    if train and p:
        raise Unsupported(flat.RANDOM)
    return x


CONVERTERS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    **alike("matmul mm bmm", _matmul),
    **alike("addmm baddbmm", _add_product),
    "scaled_dot_product_attention": _attention,
    "masked_fill": _masked_fill,
    **alike("softmax _softmax", _softmax),
    "layer_norm": partial(_normalise, True),
    "rms_norm": partial(_normalise, False),
    "add": _add,
    "sub": lambda call, x, y, alpha=1: _add(call, x, y, -alpha),
    "rsub": lambda call, x, y, alpha=1: _add(call, y, x, -alpha),
    "neg": lambda call, x: _multiply(call, x, -1),
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    **{
        name: partial(_power, exponent=exponent)
        for name, exponent in {"reciprocal": -1, "rsqrt": -0.5, "sqrt": 0.5, "square": 2}.items()
    },
    "relu": partial(_activation, relu),
    "silu": partial(_activation, flat.silu),
    "gelu": lambda call, x, approximate="none": _activation(flat.gelu(approximate), call, x),
    "tanh": partial(_activation, np.tanh),
    "sigmoid": _sigmoid,
    "mean": partial(_reduce, True),
    "sum": partial(_reduce, False),
    "dropout": _dropout,
    **alike("_to_copy alias clone contiguous detach to type_as", lambda call, x, *_, **__: x),
    **alike(
        "_unsafe_view chunk expand flatten index index_select movedim mT narrow permute reshape "
        "select slice split split_with_sizes squeeze t transpose unbind unflatten unsqueeze view",
        _rearrange,
    ),
}

# A model with one of these needs this front end.
SIGNS = frozenset(
    {"scaled_dot_product_attention", "softmax", "_softmax", "layer_norm", "rms_norm"}
    | {"reciprocal", "rsqrt", "sqrt"}
)
