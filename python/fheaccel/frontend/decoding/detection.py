"""Tells a causal language model by what it does, and widens its calibration for generating."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fheaccel.frontend import tracing
from fheaccel.frontend.decoding import networks
from fheaccel.frontend.decoding.positions import NotADecoder
from fheaccel.frontend.samples import Samples
from fheaccel.frontend.traced import Traced
from fheaccel.graph.preparation import ATTENTION_MASK, WHOLE, Argument
from fheaccel.support.arrays import Array
from fheaccel.support.errors import CompileError

_WINDOW, _LIKELIEST = 16, 40  # The tokens that the filler looks back on, and chooses among.
_EXCERPTS, _LOOPS = 32, 16
_SAME = 2e-3  # As a share of the logits' size.
_CHECKED_STEPS = 6
_log = logging.getLogger("fheaccel")


def traced(model: torch.nn.Module, samples: Samples) -> Traced | None:
    """None for any other model, and for texts that are not padded on the right."""
    (name, ids), *others = samples.batches.items()
    mask = samples.batches.get(ATTENTION_MASK, np.ones(ids.shape, int)) != 0
    sizes = {x.num_embeddings for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    is_text = ids.dtype.kind in "iu" and ids.ndim == 2 and ids.shape[1] > 2 and sizes
    if not is_text or {*dict(others)} - {ATTENTION_MASK} or mask.shape != ids.shape:
        return None
    if not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
        return None
    call = tracing.call_of(model, samples.keywords[:1])
    arguments = [Argument(name, ids.shape[1:], WHOLE)]

    def logits(rows: Array) -> Array:
        found = tracing.run(call, arguments, [rows])
        shape = tuple(getattr(found[0], "shape", ())) if len(found) == 1 else ()
        if shape[:-1] != rows.shape or shape[-1] not in sizes:
            raise NotADecoder("it does not give one score for each token of its vocabulary")
        return np.asarray(found[0].double().numpy())

    try:
        _require_causal(logits, ids[mask][: ids.shape[1]], ids.shape[1])
    except (NotADecoder, CompileError):
        return None
    try:
        ends = getattr(getattr(model, "config", None), "eos_token_id", None)
        filler = _filler(logits, ids.shape[1], ends)
        texts = _widened(ids, mask)
        filled = np.where(texts[1], texts[0], filler)
        network, client = tracing.imported(call, arguments, Samples({name: filled}))
        found, is_stray = networks.decoder(network, client, texts, filler)
        _require_same(found, last := filled[~is_stray][-1], logits(last[None]))
    except (NotADecoder, CompileError) as error:  # The usual way may still compile it.
        _log.warning(f"The model is causal, but its program will not generate: {error}")
        return None
    if strays := np.flatnonzero(is_stray[: len(ids)]).tolist():
        _log.warning(
            f"Calibration rows {strays} have huge values after the first token, and are left out. "
            "Texts like them will raise RangeError."
        )
    return replace(found, absent=tracing.absent(model, [name, ATTENTION_MASK]))


def _require_causal(logits: Callable[[Array], Array], ids: Array, tokens: int) -> None:
    rows = np.resize(ids, (1, min(tokens, _WINDOW))).repeat(2, axis=0)
    rows[1, -1] = not rows[0, -1]
    first, second = logits(rows)
    if not _is_same(first[:-1], second[:-1]):
        raise NotADecoder("a token sees later ones")


def _filler(logits: Callable[[Array], Array], tokens: int, ends: int | list[int] | None) -> Array:
    """The client gets it, so the model makes it up: it is none of the calibration's texts."""
    random, ids = np.random.default_rng(0), [0]
    while len(ids) < tokens:
        scores = logits(np.array([ids[-_WINDOW:]]))[0, -1]
        likeliest = np.setdiff1d(np.argsort(-scores)[:_LIKELIEST], [] if ends is None else ends)
        ids.append(likeliest[(scores[likeliest] + random.gumbel(size=len(likeliest))).argmax()])
    return np.array(ids)


def _widened(ids: Array, mask: Array) -> list[Array]:
    """With texts that repeat themselves, as generated ones do, and with excerpts, which begin
    anywhere and end early. The last has room for a step."""
    random, tokens = np.random.default_rng(0), ids.shape[1]
    rows, lengths = [*ids], mask.sum(axis=1).tolist()
    for count in range(_LOOPS + _EXCERPTS):
        text = ids[row := random.integers(len(ids))][mask[row]]
        start, end = np.sort(random.choice(len(text) + 1, 2, replace=False))
        if count < _LOOPS:  # After an opening, since a first token that repeats stays huge.
            loop = text[min(start, max(len(text) - 2, 0)) :][: 2 + count]
            rows.append(
                np.r_[text[: max(start, min(3, tokens // 2))], np.resize(loop, tokens)][:tokens]
            )
            lengths.append(tokens)
        else:
            rows.append(np.resize(text[start:end], tokens))
            lengths.append(min(end - start, tokens - 1))
    return [np.array(rows), (np.arange(tokens) < np.array(lengths)[:, None]).astype(np.int64)]


def _require_same(found: Traced, filled: Array, expected: Array) -> None:
    """Of both networks and PyTorch, on the last text."""
    assert found.step is not None
    ids, mask = (batch[-1:] for batch in found.batches)
    positions = np.unique(np.linspace(1, len(filled) - 1, _CHECKED_STEPS).astype(int))
    rows = np.full(len(positions), len(found.batches[0]) - 1)
    (steps,) = found.step.results([x[:, None] for x in (filled[positions], positions, rows)])
    (whole,) = found.results([ids, mask])
    if not (_is_same(whole, expected) and _is_same(steps, expected[0, positions])):
        raise NotADecoder("one token at a time does not give PyTorch's logits")


def _is_same(ours: Array, theirs: Array) -> bool:
    return bool(np.abs(ours - theirs).max() <= _SAME * np.abs(theirs).max())
