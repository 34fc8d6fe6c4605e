"""From a model and its samples to a network, which is then held to PyTorch's own results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fheaccel.frontend import ir
from fheaccel.frontend.client_steps import ClientSteps
from fheaccel.frontend.importer import KEPT, export, import_network
from fheaccel.frontend.importer.client import ClientViews
from fheaccel.frontend.importer.values import SAMPLES
from fheaccel.frontend.norms import with_rms_norms
from fheaccel.frontend.samples import Samples, parameters_of
from fheaccel.frontend.traced import Traced
from fheaccel.graph import preparation as steps
from fheaccel.graph.preparation import ATTENTION_MASK, IDS, MASK, REAL, WHOLE, Argument
from fheaccel.support.arrays import Array
from fheaccel.support.errors import CompileError

# As shares of an output's size: what padding may change it by, and what rounding may.
_SAME, _CLOSE = 1e-3, 0.05
_STOCK_ENCODERS = torch.nn.TransformerEncoder | torch.nn.TransformerEncoderLayer
# A cache of keys and values is state for a later call, and no result.
_OPTIONS = {"use_cache": False}


def trace(model: torch.nn.Module, samples: Samples) -> Traced:
    has_keywords, samples = bool(samples.keywords), _with_padding_keyword(model, samples)
    call, refusals = call_of(model, samples.keywords), list[CompileError]()
    for arguments in _readings(model, samples):
        try:
            exported = _exported(call, arguments, samples)
            # The graph has the size of its batch built in, so the check takes another if it can.
            with suppress(CompileError):
                run(call, arguments, examples := samples.first(SAMPLES + 1))
                break
            run(call, arguments, examples := samples.first(SAMPLES))
            break
        except CompileError as refusal:
            refusals.append(refusal)
    else:
        raise refusals[0]
    network, client = imported(call, arguments, samples, exported)
    traced = Traced.of(network, client, list(samples.batches.values()))
    traced = replace(traced, has_keywords=has_keywords, absent=absent(model, samples.batches))

    def agrees(candidate: Traced, given: Sequence[Array], share: float) -> bool:
        expected = run(call, arguments, given)
        mask = next(
            (x for x, a in zip(given, arguments, strict=True) if a.name == ATTENTION_MASK), None
        )
        outputs = zip(candidate.results(given), expected, candidate.network.outputs, strict=True)
        return all(
            _is_close(ours, theirs.double().movedim(output.batch_axis, 0).numpy(), mask, share)
            for ours, theirs, output in outputs
        )

    if padded := _with_padding_filled(traced, arguments):
        filler = _padding_id(model, samples)
        if agrees(padded, _shortened(examples, arguments, filler), _SAME):
            _allow_any_length(client, arguments, filler)
            return padded
    if not agrees(traced, examples, _CLOSE):
        raise CompileError(
            f"{type(model).__name__} gives other results than its exported graph does here; check "
            "that it keeps no state between calls, and treats each sample alike at any batch size"
        )
    return traced


def call_of(model: torch.nn.Module, keywords: Sequence[str]) -> export.Call:
    options = {name: x for name, x in _OPTIONS.items() if name in parameters_of(model)}
    return export.Call(model, keywords, **options)


def imported(
    call: export.Call,
    arguments: Sequence[Argument],
    samples: Samples,
    exported: export.Exported | None = None,
) -> tuple[ir.Network, ClientSteps]:
    exported = exported or _exported(call, arguments, samples)
    client = ClientViews(arguments, [batch[:64] for batch in samples.batches.values()])
    dtype = np.float64 if call.dtype == torch.float64 else np.float32
    return with_rms_norms(import_network(exported, arguments, client, dtype)), client


def absent(model: torch.nn.Module, given: Iterable[str]) -> tuple[str, ...]:
    ignored = {*given, "label", "labels", *_OPTIONS}
    return tuple(name for name in parameters_of(model) if name not in ignored)


def _exported(
    call: export.Call, arguments: Sequence[Argument], samples: Samples
) -> export.Exported:
    return export.export(call, _tensors(call, arguments, samples.first(SAMPLES)), KEPT)


def run(call: export.Call, arguments: Sequence[Argument], batches: Sequence[Array]) -> Any:
    try:
        with export.quietly():
            return call(*_tensors(call, arguments, batches))
    except Exception as error:  # The model's own code may raise anything.
        raise CompileError(f"the model fails on the calibration data ({error})") from error


def _with_padding_keyword(model: torch.nn.Module, samples: Samples) -> Samples:
    """PyTorch's own encoders take a padding mask only by its keyword."""
    (name, x), *others = samples.batches.items()
    if not (isinstance(model, _STOCK_ENCODERS) and len(others) == 1 and not samples.keywords):
        return samples
    keyword = "src_key_padding_mask"
    return Samples({name: x, keyword: others[0][1] != 0}, (keyword,))


def _readings(model: torch.nn.Module, samples: Samples) -> Iterator[list[Argument]]:
    """Integers are indices if the model has tables. Otherwise they may be pixels, or counts."""
    batches, defaults = samples.batches, dict(samples.defaults)
    first = next(iter(batches.values()))

    def kind(name: str, x: Array, of_integers: str) -> str:
        is_beside = x is not first and first.ndim == 3 and x.shape == first.shape[:2]
        if ("mask" in name or is_beside) and np.isin(x, (0, 1)).all():
            return MASK
        return REAL if x.dtype.kind == "f" and name != IDS else of_integers

    has_tables = any(
        isinstance(x, torch.nn.Embedding | torch.nn.EmbeddingBag) for x in model.modules()
    )
    readings = (
        tuple(kind(name, x, of_integers) for name, x in batches.items())
        for of_integers in ((WHOLE, REAL) if has_tables else (REAL, WHOLE))
    )
    for kinds in dict.fromkeys(readings):
        pairs = zip(batches.items(), kinds, strict=True)
        yield [Argument(name, x.shape[1:], each, defaults.get(name)) for (name, x), each in pairs]


def _tensors(
    call: export.Call, arguments: Sequence[Argument], batches: Sequence[Array]
) -> list[torch.Tensor]:
    def typed(argument: Argument, x: Array) -> torch.Tensor:
        if argument.kind == REAL or (argument.kind == MASK and x.dtype.kind == "f"):
            return torch.tensor(x.astype(np.float64), dtype=call.dtype)
        return torch.tensor(x if x.dtype.kind == "b" else x.astype(np.int64))

    return list(map(typed, arguments, batches))


def _is_close(ours: Array, theirs: Array, mask: Array | None, share: float) -> bool:
    """At real tokens, and where PyTorch's are finite."""
    if mask is not None and theirs.shape[: mask.ndim] == mask.shape:
        ours, theirs = ours[mask != 0], theirs[mask != 0]
    ours, theirs = ours[finite := np.isfinite(theirs)], theirs[finite]
    errors = np.abs(ours - theirs)[np.isfinite(ours)]
    return bool(errors.max(initial=0) <= share * np.abs(theirs).max(initial=0) + 1e-5)


def _with_padding_filled(traced: Traced, arguments: Sequence[Argument]) -> Traced | None:
    """For a text: with the first token's embedding in place of the padding's."""
    names, client = [each.name for each in arguments], traced.client
    if IDS not in names or ATTENTION_MASK not in names:
        return None
    mask, layers = names.index(ATTENTION_MASK), list(traced.network.layers)
    if arguments[mask].kind != MASK or len(arguments[mask].shape) != 1:
        return None
    for index, each in traced.network.inputs.items():
        if client.facts[each.step].tables and not layers[index].size % arguments[mask].shape[0]:
            filled = client.add(steps.FillPadding((each.step, mask)))
            layers[index] = replace(layers[index], operation=replace(each, step=filled))
    return replace(traced, network=replace(traced.network, layers=layers))


def _padding_id(model: torch.nn.Module, samples: Samples) -> float:
    configs = (getattr(module, "config", None) for module in model.modules())
    stated = (getattr(config, "pad_token_id", None) for config in configs)
    seen = samples.batches[IDS][samples.batches[ATTENTION_MASK] == 0]
    return float(next((each for each in (*stated, *seen[:1]) if each is not None), 0))


def _shortened(
    examples: Sequence[Array], arguments: Sequence[Argument], filler: float
) -> list[Array]:
    """With the second half of the first text as padding."""
    shortened = {each.name: x.copy() for each, x in zip(arguments, examples, strict=True)}
    real = np.flatnonzero(shortened[ATTENTION_MASK][0])
    hidden = real[max(len(real) // 2, 1) :]
    shortened[ATTENTION_MASK][0, hidden], shortened[IDS][0, hidden] = 0, filler
    return list(shortened.values())


def _allow_any_length(client: ClientSteps, arguments: Sequence[Argument], filler: float) -> None:
    shape = next(each.shape for each in arguments if each.name == IDS)
    for index, each in enumerate(arguments):
        if each.shape == shape:
            client.steps[index] = replace(each, filler=filler if each.name == IDS else 0.0)
