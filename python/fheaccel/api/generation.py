"""A client's side of generating text: the checks, the choice of each token, and the loop."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fheaccel.api.spec import Spec
from fheaccel.api.values import as_integer
from fheaccel.graph.preparation import ATTENTION_MASK, IDS
from fheaccel.support.arrays import Array, as_numbers
from fheaccel.support.errors import InputError

# From a step's number and its inputs to its logits. The prompt is step 0.
Evaluate: TypeAlias = Callable[[int, Sequence[Any]], Array]


class Chooser:
    def __init__(self, temperature: float, top_k: int | None, seed: int | None) -> None:
        is_number = isinstance(temperature, numbers.Real)
        if not (is_number and 0 <= temperature < math.inf):
            raise InputError(f"temperature is {temperature!r}; use 0, or a number above it")
        if top_k is not None and (as_integer(top_k, "top_k") < 1 or not temperature):
            raise InputError("top_k is a count of tokens to sample among; give a temperature too")
        if seed is not None and as_integer(seed, "seed") < 0:
            raise InputError(f"seed is {seed}; use a whole number from 0")
        self._temperature, self._top_k = float(temperature), top_k
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        """The largest after Gumbel noise is a sample of the softmax."""
        likeliest = np.argsort(-logits, kind="stable")[: self._top_k]
        noise = self._temperature * self._random.gumbel(size=len(likeliest))
        return int(likeliest[(logits[likeliest] + noise).argmax()])


class Text:
    """A prompt and what follows it. All that can be refused is refused here, before any work."""

    def __init__(self, spec: Spec, prompt: Any, count: int, stop: Collection[int]) -> None:
        if not (spec.step and spec.preparation and (context := spec.preparation.tokens)):
            raise InputError(
                "this program cannot generate; compile a causal language model, with batch=1, "
                "parameters that bootstrap, and texts that are padded on the right"
            )
        self.prompt, self.count = _ids(prompt), as_integer(count, "max_new_tokens")
        stop = stop if isinstance(stop, Collection) else [stop]
        self._stop = {as_integer(each, "a stop token") for each in stop}
        if self.count < 0:
            raise InputError(f"max_new_tokens is {count}; use a whole number from 0")
        if len(self.prompt) + self.count > context:
            raise InputError(
                f"a prompt of {len(self.prompt)} tokens and {count} new ones do not fit the "
                f"compiled context of {context}; use fewer, or compile with texts that are padded "
                "to a greater length"
            )
        spec.pack(self.inputs(0))
        self.tokens: list[int] = []

    def inputs(self, step: int) -> list[Any]:
        if step == 0:
            return [self.prompt]
        return [(self.prompt + self.tokens)[-1:], [len(self.prompt) + step - 1]]

    def continued(
        self, evaluate: Evaluate, choose: Chooser, on_token: Callable[[int], object] | None
    ) -> list[int]:
        """Whatever stops it has the ids so far as its `tokens`."""
        if on_token is not None and not callable(on_token):
            raise InputError(f"on_token is {on_token!r}; give a function of a token's id, or None")
        try:
            for step in range(self.count):
                logits = evaluate(step, self.inputs(step))
                self.tokens.append(choose(logits if step else logits[len(self.prompt) - 1]))
                if on_token:
                    on_token(self.tokens[-1])
                if self.tokens[-1] in self._stop:
                    break
        except BaseException as error:
            error.tokens = [*self.tokens]  # type: ignore[attr-defined]
            error.add_note(f"The new ids so far, which are also its `tokens`: {self.tokens}")
            raise
        return self.tokens


def _ids(prompt: Any) -> list[int]:
    """Of a list, an array or a tokenizer's batch, which may have one row."""
    if isinstance(prompt, str) or (isinstance(prompt, Mapping) and IDS not in prompt):
        raise InputError("the prompt must be token ids; pass tokenizer(text).input_ids")
    parts = prompt if isinstance(prompt, Mapping) else {IDS: prompt}
    ids = as_numbers(parts[IDS], "the prompt")
    real = as_numbers(parts.get(ATTENTION_MASK, np.ones(ids.shape)), "the mask") != 0
    if ids.shape not in ((ids.size,), (1, ids.size)) or real.shape != ids.shape or not real.any():
        raise InputError(f"the prompt has shape {ids.shape}; give the ids of one text")
    if np.iscomplexobj(ids) or (ids % 1).any():
        raise InputError("the prompt has fractions; give token ids")
    return [int(each) for each in ids[real]]
