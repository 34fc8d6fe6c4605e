"""Pretrained models of five kinds, unchanged from the hub, simulated beside PyTorch.

    python -m bench.pretrained [MODEL ...]

It fails unless each gives PyTorch's class, answer or next token, or a cosine of 0.999.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import fheaccel as fa
from fheaccel.models import bert, classifiers, hub, imagenet
from fheaccel.pipelines.photos import standardise
from fheaccel.support.arrays import Array

_LEAST_COSINE = 0.999
_STORY = "The ferry left Tallinn at dawn, and reached Helsinki two hours later in heavy rain."


@dataclass(frozen=True)
class Case:
    model: Any
    calibration: Any
    inputs: Any
    verdict: Callable[[list[Array], list[Array]], tuple[bool, str]]  # From ours and PyTorch's.


class SentenceEmbedding(torch.nn.Module):
    """The mean of the real tokens' hidden states, at length 1."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        real = attention_mask[..., None]
        return torch.nn.functional.normalize((hidden * real).sum(1) / real.sum(1), dim=1)


def _same_choice(ours: list[Array], theirs: list[Array]) -> tuple[bool, str]:
    chosen, wanted = ([x.argmax(-1).ravel() for x in each] for each in (ours, theirs))
    same = np.concatenate(chosen) == np.concatenate(wanted)
    return bool(same.all()), f"PyTorch's choice in {same.sum()} of {same.size}"


def _near(ours: list[Array], theirs: list[Array]) -> tuple[bool, str]:
    cosine = min(map(bert.least_cosine, ours, theirs))
    return cosine >= _LEAST_COSINE, f"least cosine {cosine:.6f}"


def _photos(auto: str, verdict: Any, name: str) -> Case:
    model = getattr(hub.library(), auto).from_pretrained(name)
    pictures = classifiers.pictures_of(name)
    photos = imagenet.calibration_images(pictures.side)
    samples = standardise(photos, pictures)
    return Case(model, samples, samples[:1, :, :, ::-1].copy(), verdict)


def _encoder(name: str, auto: str) -> bert.Encoder:
    library = hub.library()
    tokenizer = library.AutoTokenizer.from_pretrained(name)
    return bert.Encoder(getattr(library, auto).from_pretrained(name), tokenizer)


def _sentences(name: str) -> Case:
    encoder = _encoder(name, "AutoModel")
    texts = encoder.tokenise([_STORY, "Where is the nearest pharmacy?", "ok"], 32)
    return Case(SentenceEmbedding(encoder.model), encoder.calibration_batch(32), texts, _near)


def _questions(name: str) -> Case:
    encoder = _encoder(name, "AutoModelForQuestionAnswering")
    lines = hub.calibration_texts()
    sized = partial(encoder.tokenizer, padding="max_length", max_length=64, truncation=True)
    pairs = sized([f"What of {x[-20:]}?" for x in lines], lines[::-1], return_tensors="np")
    general = encoder.calibration_batch(64)
    calibration = {part: np.concatenate([x, pairs[part]]) for part, x in general.items()}
    asked = ["Where did the ferry go?", "When did it leave?", "What was the weather like?"]
    inputs = sized(asked, [_STORY] * len(asked), return_tensors="np")
    return Case(encoder.model, calibration, {x: inputs[x] for x in general}, _same_choice)


def _prompts(name: str) -> Case:
    encoder = _encoder(name, "AutoModelForCausalLM")
    prompts = ["The capital of France is the city of", "Once upon a time, there was a little"]
    inputs = encoder.tokenise(prompts, 16)
    last = range(len(prompts)), inputs["attention_mask"].sum(1) - 1

    def verdict(ours: list[Array], theirs: list[Array]) -> tuple[bool, str]:
        return _same_choice([ours[0][last]], [theirs[0][last]])

    return Case(encoder.model, encoder.calibration_batch(16), inputs, verdict)


MODELS: dict[str, Callable[[str], Case]] = {
    "google/vit-base-patch16-224": partial(
        _photos, "AutoModelForImageClassification", _same_choice
    ),
    "facebook/dinov2-small": partial(_photos, "AutoModel", _near),
    "sentence-transformers/all-MiniLM-L6-v2": _sentences,
    "distilbert/distilbert-base-cased-distilled-squad": _questions,
    "distilbert/distilgpt2": _prompts,
}


def check(name: str) -> bool:
    case, start = MODELS[name](name), time.perf_counter()
    program = fa.compile(case.model.eval(), case.calibration)
    seconds, found = time.perf_counter() - start, program.simulate(case.inputs)
    with torch.no_grad():
        if isinstance(case.inputs, dict):
            expected = case.model(**{part: torch.tensor(x) for part, x in case.inputs.items()})
        else:
            expected = case.model(torch.tensor(case.inputs))
    ours = list(found) if isinstance(found, tuple) else [found]
    results = [expected] if isinstance(expected, torch.Tensor) else expected.to_tuple()
    theirs = [x.numpy() for x in results[: len(ours)]]
    if isinstance(case.inputs, dict):
        padding = case.inputs["attention_mask"] == 0
        for x, y in zip(ours, theirs, strict=True):
            if x.shape[:2] == padding.shape:
                x[padding] = y[padding]
    holds, verdict = case.verdict(ours, theirs)
    error = max(np.abs(x - y).max() for x, y in zip(ours, theirs, strict=True))
    print(
        f"{name}: {verdict}; largest error {error:.2g}; {program.bootstraps} bootstraps, "
        f"{program.key_bytes / 1e9:.1f} GB of keys; compiled in {seconds:.0f} s",
        flush=True,
    )
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="part of a name")
    parts = parser.parse_args().models or [""]
    if not (names := [name for name in MODELS if any(part in name for part in parts)]):
        parser.error(f"the models are {', '.join(MODELS)}")
    if missed := [name for name in names if not check(name)]:
        sys.exit(f"not PyTorch's result: {', '.join(missed)}")


if __name__ == "__main__":
    main()
