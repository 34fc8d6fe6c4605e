"""PyTorch's tensors as views of a network's layers.

A view holds a label in place of each element. Any call that only moves elements is run on the
labels, so heads may be split, transposed and merged in whatever way a model likes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.core.arrays import Array, next_power_of_two
from fheaccel.nn.builder import SAMPLES, Unsupported
from fheaccel.nn.tokens.network import Mix, Network, Output, Scores, Sum, Term

MIXES_TOKENS = (
    "it mixes tokens or samples, which only attention and a final mean over tokens may; inputs are "
    "(batch, tokens, features), as with batch_first=True"
)
# An additive mask hides what it lowers by more than this.
HIDDEN = -1000.0


@dataclass(frozen=True, eq=False)
class Rows:
    term: Term
    labels: Array  # (sample * tokens + token) * term.width + feature

    @property
    def rows(self) -> Array:
        return self.labels // self.term.width

    @property
    def features(self) -> Array:
        return self.labels % self.term.width

    def along_last(self) -> tuple[Term, Array]:
        """The term whose features are the last dimension, and the row of each vector of those."""
        rows, features = self.rows, self.features.reshape(-1, self.labels.shape[-1])
        if (rows != rows[..., :1]).any() or (features != features[0]).any():
            raise Unsupported(MIXES_TOKENS)
        return self.term.select(features[0]), rows[..., :1]


@dataclass(frozen=True, eq=False)
class Pairs:
    """Attention's scores or weights. They become a layer once the width of a head is known."""

    query: Term
    key: Term
    heads: int
    labels: Array  # ((sample * tokens + token) * heads + head) * tokens + other token
    name: str
    softmax: bool = False
    masked: bool = False


def whole_rows(term: Term, rows: Array) -> Rows:
    return Rows(term, rows * term.width + np.arange(term.width))


def aligned(left: Rows, right: Rows) -> tuple[Term, Term, Array]:
    """Two terms whose features meet element by element, and the labels of the result."""
    rows, other_rows = np.broadcast_arrays(left.rows, right.rows)
    if (rows != other_rows).any():
        raise Unsupported(MIXES_TOKENS)
    meetings = left.features * right.term.width + right.features
    present = np.bincount(meetings.ravel()) > 0
    ours, theirs = np.divmod(np.flatnonzero(present), right.term.width)
    labels = rows * len(ours) + (np.cumsum(present) - 1)[meetings]
    return left.term.select(ours), right.term.select(theirs), labels


def with_constant(x: Rows, constant: Array, network: Network) -> tuple[Rows, Array]:
    """x, broadcast against a constant, and the constant for each feature, or token and feature."""
    if constant.size == 1:
        shape = np.broadcast_shapes(x.labels.shape, constant.shape)
        return replace(x, labels=np.broadcast_to(x.labels, shape)), constant.reshape(1, 1)
    labels, constant = np.broadcast_arrays(x.labels, constant)
    was_narrower, x = x.labels.shape[-1] < labels.shape[-1], replace(x, labels=labels)
    if was_narrower:
        x = whole_rows(*x.along_last())
    for tokens in 1, network.count:
        table = np.zeros((next_power_of_two(tokens), x.term.width))
        place = x.rows % tokens, x.features
        table[place] = constant
        if np.array_equal(table[place], constant):
            table[tokens:] = table[0]
            return x, table
    raise Unsupported("its constant must depend on no more than the token and the feature")


def pair_up(query: Rows, key: Rows, network: Network, name: str) -> Pairs:
    """The products of (..., tokens, features) with (..., all the tokens, features)."""
    count = network.count
    lead = np.broadcast_shapes(query.labels.shape[:-2], key.labels.shape[:-2])
    (query_rows, ours), (key_rows, theirs) = (_by_head(x, lead) for x in (query, key))
    first = query_rows[:, :1] // count * count
    if (
        not np.array_equal(key_rows, first + np.arange(count))
        or (query_rows - first >= count).any()
    ):
        raise Unsupported(MIXES_TOKENS)
    features, head = np.unique(np.hstack([ours, theirs]), axis=0, return_inverse=True)
    labels = (query_rows * len(features) + head.reshape(-1, 1))[..., None] * count + np.arange(
        count
    )
    ours, theirs = (half.ravel() for half in np.hsplit(features, 2))
    terms = query.term.select(ours), key.term.select(theirs)
    return Pairs(*terms, len(features), labels.reshape(*lead, -1, count), name)


def masked(pairs: Pairs, mask: Array, probe: Array | None, network: Network) -> Pairs:
    """`mask` is True for the pairs that count, or is added. It was computed from `probe`."""
    if pairs.softmax or (mask.dtype.kind == "f" and ((mask != 0) & (mask > HIDDEN)).any()):
        raise Unsupported("a bias or a late mask on attention is not supported; only mask padding")
    visible, labels = np.broadcast_arrays(
        mask == 0 if mask.dtype.kind == "f" else mask, pairs.labels
    )
    if visible.all():
        return pairs
    count = network.count
    for real in (True, False) if probe is not None else ():
        assert probe is not None
        marks = probe[labels // (count * pairs.heads * count), labels % count] != 0
        if np.array_equal(visible, marks == real) and network.real_in_mask in (None, real):
            network.real_in_mask = real
            return replace(pairs, masked=True)
    raise Unsupported(
        "its attention is causal or otherwise restricted, as in a decoder; only encoders, whose "
        "tokens see all others but padding, are supported"
    )


def mix(pairs: Pairs, value: Rows, network: Network, name: str) -> Rows:
    count, size = network.count, value.labels.shape[-1]
    lead = np.broadcast_shapes(pairs.labels.shape[:-2], value.labels.shape[:-2])
    labels = np.broadcast_to(pairs.labels, (*lead, *pairs.labels.shape[-2:]))
    labels = labels.reshape(-1, *labels.shape[-2:])
    rows, head = np.divmod(labels[..., 0] // count, pairs.heads)
    value_rows, features = _by_head(value, lead)
    table = np.full((pairs.heads, size), -1)
    table[head[:, 0]] = features
    if not (
        np.array_equal(labels, labels[..., :1] // count * count + np.arange(count))
        and np.array_equal(value_rows, rows[:, :1] // count * count + np.arange(count))
        and (table[head] == features[:, None]).all()
    ):
        raise Unsupported(MIXES_TOKENS)
    scores, width = _add_scores(pairs, size, network)
    term = network.add(Mix(scores), (value.term.select(_widened(table, width)),), name)
    mixed = (rows * term.width + head * width)[..., None] + np.arange(size)
    return Rows(term, mixed.reshape(*lead, -1, size))


def output(x: Rows | Pairs, network: Network) -> Output:
    count = network.count
    if isinstance(x, Pairs):
        rest, other = np.divmod(x.labels, count)
        rows, head = np.divmod(rest, x.heads)
        layer, places = _add_scores(x, 1, network)[0], [rows % count, head, other]
    else:
        features, positions = np.unique(x.features, return_inverse=True)
        rows, places = x.rows, [x.rows % count, positions.reshape(x.labels.shape)]
        layer = network.add(Sum(), (x.term.select(features),), x.term.name).layer
    samples = np.arange(SAMPLES).reshape(-1, *[1] * (rows.ndim - 1))
    if (
        len(rows) != SAMPLES
        or (rows // count != samples).any()
        or any((p != p[0]).any() for p in places)
    ):
        raise Unsupported(MIXES_TOKENS)
    return Output(layer, tuple(place[0] for place in places))


def _by_head(x: Rows, lead: Sequence[int]) -> tuple[Array, Array]:
    """The rows and the features of each matrix in the last two dimensions."""
    shape = x.labels.shape[-2:]
    x = replace(x, labels=np.broadcast_to(x.labels, (*lead, *shape)).reshape(-1, *shape))
    rows, features = x.rows, x.features
    if (rows != rows[..., :1]).any() or (features != features[:, :1]).any():
        raise Unsupported(MIXES_TOKENS)
    return rows[..., 0], features[:, 0]


def _add_scores(pairs: Pairs, least_width: int, network: Network) -> tuple[int, int]:
    if pairs.masked and not pairs.softmax:
        raise Unsupported("masked scores must go into a softmax")
    own = np.arange(pairs.query.width).reshape(pairs.heads, -1)
    width = next_power_of_two(max(own.shape[1], least_width))
    terms = tuple(term.select(_widened(own, width)) for term in (pairs.query, pairs.key))
    return network.add(Scores(width, pairs.softmax, pairs.masked), terms, pairs.name).layer, width


def _widened(features: Array, width: int) -> Array:
    return np.pad(features, [(0, 0), (0, width - features.shape[1])], constant_values=-1).ravel()
