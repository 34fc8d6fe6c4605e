"""Hugging Face encoders, and the text that they are calibrated on. Loading one imports PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fheaccel.models import hub
from fheaccel.pipelines.tokens import checked_texts, padded
from fheaccel.support.arrays import Array
from fheaccel.support.errors import CompileError, InputError

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MOST_TOKENS = 512

_USUAL_TOKENS = (32, 64, 128, 256, MOST_TOKENS)
_RANDOM_TEXTS = 8


@dataclass(frozen=True)
class Encoder:
    model: Any
    tokenizer: Any

    @staticmethod
    def load(name: str) -> Encoder:
        """With its sequence-classification head if it has one, and otherwise bare."""
        library, config = hub.library(), hub.config(name)
        is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING
        if not is_encoder or config.is_encoder_decoder or getattr(config, "is_decoder", False):
            raise CompileError(
                f"{name} is a {config.model_type} model; give a text encoder such as BERT, "
                "DistilBERT or RoBERTa, or for a language model use `fheaccel run gpt2`"
            )
        classifies = any(
            x.endswith("ForSequenceClassification") for x in config.architectures or ()
        )
        auto = library.AutoModelForSequenceClassification if classifies else library.AutoModel
        tokenizer = hub.tokenizer(name)
        with hub.loading(name):
            model = auto.from_pretrained(name).float().eval()
        if not classifies and hasattr(model, "pooler"):
            model.pooler = None  # Only the hidden states are wanted.
        return Encoder(model, tokenizer)

    @property
    def labels(self) -> list[str] | None:
        if not type(self.model).__name__.endswith("ForSequenceClassification"):
            return None
        return hub.labels(self.model)

    @property
    def weights(self) -> list[Array]:
        return [tensor.numpy() for tensor in self.model.state_dict().values()]

    def tokenise(self, texts: Sequence[str], tokens: int | None) -> dict[str, Array]:
        """Padded to `tokens`, by default the least usual count that fits. Nothing is cut."""
        least = len(self._ids([""])[0])
        if tokens is not None and not least <= tokens <= MOST_TOKENS:
            raise InputError(f"tokens is {tokens}; use a number from {least} to {MOST_TOKENS}")
        ids = self._ids(texts)
        longest = max(map(len, ids))
        tokens = tokens or next((n for n in _USUAL_TOKENS if n >= longest), MOST_TOKENS)
        if longest > tokens:
            cure = "shorten it" + (f", or use {longest} tokens" if longest <= MOST_TOKENS else "")
            raise InputError(f"a text has {longest} tokens, and the program takes {tokens}; {cure}")
        return self._padded(ids, tokens)

    def calibration_batch(self, tokens: int, own: Sequence[str] = ()) -> dict[str, Array]:
        """The same on every call, so the ranges found with it reveal nothing about an input.

        It has the shipped texts, the user's own, and random tokens.
        """
        ids = self._ids(["", *hub.calibration_texts(own)], truncation=True, max_length=tokens)
        random, marks = np.random.default_rng(0), ids[0]
        ordinary = np.setdiff1d(range(len(self.tokenizer)), self.tokenizer.all_special_ids)
        for length in np.linspace(0, max(tokens - 2, 0), _RANDOM_TEXTS + 1, dtype=int)[1:]:
            ids.append([*marks[:1], *random.choice(ordinary, length), *marks[-1:]][:tokens])
        return self._padded([row for row in ids if row], tokens)

    def run(self, batch: dict[str, Array]) -> Array:
        """PyTorch's logits, or its last hidden state."""
        import torch

        with torch.no_grad():
            outputs = self.model(**{name: torch.from_numpy(x) for name, x in batch.items()})
        return np.asarray(outputs[0].numpy())

    def _ids(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        return list(self.tokenizer(checked_texts(texts), **options)["input_ids"])

    def _padded(self, ids: Sequence[Sequence[int]], tokens: int) -> dict[str, Array]:
        return padded(ids, tokens, self.tokenizer.pad_token_id or 0)


def least_cosine(ours: Array, theirs: Array) -> float:
    """Among the tokens' hidden states."""
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    return float(((ours * theirs).sum(axis=-1) / lengths).min())
