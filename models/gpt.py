"""Hugging Face's causal language models, and the text that they are calibrated on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fheaccel.models import hub
from fheaccel.pipelines.tokens import checked_texts, padded
from fheaccel.support.arrays import Array, next_power_of_two
from fheaccel.support.errors import CompileError, InputError

DEFAULT_MODEL = "distilbert/distilgpt2"
USUAL_CONTEXT, MOST_CONTEXT = 32, 512

_WRITTEN_TOKENS = 4096  # That the model writes for its own calibration.
_OPENING_TOKENS = 6


def is_decoder(config: Any) -> bool:
    endings = "ForCausalLM", "LMHeadModel"
    return any(kind.endswith(endings) for kind in config.architectures or ())


@dataclass(frozen=True)
class Decoder:
    model: Any
    tokenizer: Any

    @staticmethod
    def load(name: str) -> Decoder:
        """This imports PyTorch."""
        library, config = hub.library(), hub.config(name)
        if not is_decoder(config):
            raise CompileError(f"{name} is not a causal language model; give one such as GPT-2")
        with hub.loading(name):
            model = library.AutoModelForCausalLM.from_pretrained(name).float().eval()
            model.generation_config = library.GenerationConfig(pad_token_id=0)  # No penalties.
            return Decoder(model, hub.tokenizer(name))

    @property
    def stop(self) -> list[int]:
        return [each for each in [self.tokenizer.eos_token_id] if each is not None]

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer(checked_texts([text])[0])["input_ids"])

    def context(self, needed: int, asked: int | None) -> int:
        """By default the least power of two from the usual that fits."""
        most = min(
            MOST_CONTEXT, getattr(self.model.config, "max_position_embeddings", MOST_CONTEXT)
        )
        if asked is not None and not 3 <= asked <= most:
            raise InputError(f"the context is {asked}; use a number of tokens from 3 to {most}")
        context = asked or min(max(USUAL_CONTEXT, next_power_of_two(max(needed, 1))), most)
        if needed > context:
            raise InputError(
                f"the prompt and the new tokens come to {needed}, and the context is {context}; "
                "use fewer" + ", or a larger --context" * (needed <= most)
            )
        return context

    def calibration_batch(self, context: int, own: Sequence[str] = ()) -> dict[str, Array]:
        """The same on every call, so the ranges found with it reveal nothing about a prompt.

        It has the shipped lines, the user's own, and what the model itself writes after a few
        words: greedily, which soon repeats itself, and by sampling, which covers many subjects.
        """
        import torch

        rows = [self.ids(text)[:context] for text in hub.calibration_texts(own)]
        size = min(_OPENING_TOKENS, context // 2)
        openings = [row[:size] for row in rows if len(row) >= size]
        count = max(_WRITTEN_TOKENS // context // 4, 1)
        random = np.random.default_rng(0)
        words = random.choice(np.unique(np.concatenate(rows)), (2 * count, 1)).astype(int).tolist()
        chosen = [openings[i] for i in random.integers(len(openings), size=2 * count)]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            for starts, samples in (chosen[::2], False), (chosen[1::2], True), (words, True):
                written = self._continued(starts, context - len(starts[0]), samples)
                rows += [row[: 1 + self._length(row[1:])] for row in written]
        return padded([row for row in rows if row], context, 0)

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        """PyTorch's, up to the end of the text."""
        tokens = self._continued([prompt], count, False)[0][len(prompt) :]
        return tokens[: self._length(tokens) + 1]

    def _length(self, ids: Sequence[int]) -> int:
        """Before the end of the text."""
        return next((at for at, each in enumerate(ids) if each in self.stop), len(ids))

    def _continued(
        self, rows: Sequence[Sequence[int]], count: int, samples: bool
    ) -> list[list[int]]:
        import torch

        ids = torch.tensor(rows)
        options = {"max_new_tokens": count, "do_sample": samples, "eos_token_id": None}
        return list(
            self.model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
        )
