"""What a client does to a sequence before it encrypts: look up embeddings, and fill the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fheaccel.core.arrays import Array, as_numbers
from fheaccel.core.errors import InputError


@dataclass(frozen=True, eq=False)
class TokenInput:
    """The first port has a row for each token, and the second, if any, is 1 for each real one.

    Rows that hold no token repeat the first. Attention ignores them, and whatever range holds for
    the first token holds for them.
    """

    count: int
    takes_mask: bool = False
    real_in_mask: bool | None = None  # What marks a real token, if attention uses the mask.
    table: Array | None = None  # For text: a row for each token id,
    positions: Array | None = None  # one to add to it at each position,
    kinds: Array | None = None  # and one more for each token type, as in a pair of texts.
    padding_id: int | None = None  # If it would shift the positions of the tokens after it.

    def prepare(self, inputs: Sequence[Any], shape: tuple[int, ...]) -> list[Array]:
        """From what the user gives to a batch, or one sample, for each port."""
        if self.table is None:
            rows, real = self._from_tensors(inputs, shape[1])
        else:
            ids, kinds, real = read_text_batch(
                inputs[0] if len(inputs) == 1 else inputs, self.count
            )
            if (ids[real] == self.padding_id).any():
                raise InputError("a text contains the model's padding token; remove it")
            rows = _look_up(self.table, ids, "ids") + self.positions
            if self.kinds is not None:
                rows = rows + _look_up(self.kinds, kinds, "types")
            rows = np.where(real[..., None], rows, rows[..., :1, :])
        source = np.arange(shape[0]) * (np.arange(shape[0]) < self.count)
        real = real[..., source] & (np.arange(shape[0]) < self.count)
        return [rows[..., source, :], *([] if self.real_in_mask is None else [real])]

    def _from_tensors(self, inputs: Sequence[Any], width: int) -> tuple[Array, Array]:
        if len(inputs) == 1 and self.takes_mask and isinstance(inputs[0], tuple | list):
            inputs = inputs[0]
        if len(inputs) != 1 + self.takes_mask:
            raise InputError(f"the program takes {1 + self.takes_mask} inputs, not {len(inputs)}")
        rows, *masks = (as_numbers(x, "the input") for x in inputs)
        if self.count == 1 and rows.ndim in (1, 2):
            rows = rows[..., None, :]
        if rows.shape[-2:] != (self.count, width) or any(m.shape != rows.shape[:-1] for m in masks):
            raise InputError(
                f"the inputs have shapes {[x.shape for x in (rows, *masks)]}; the program was "
                f"compiled for {self.count} tokens of {width} features"
            )
        if self.real_in_mask is None:
            return rows, np.ones(rows.shape[:-1], bool)
        real = (masks[0] != 0) == self.real_in_mask
        if not real.any(axis=-1).all():
            raise InputError("the mask leaves a sample no token; keep at least one")
        return rows, real


def _look_up(table: Array, indices: Array, what: str) -> Array:
    if indices.min() < 0 or indices.max() >= len(table):
        raise InputError(
            f"the token {what} run from {indices.min()} to {indices.max()}, and the model has "
            f"{len(table)}; use the model's own tokenizer"
        )
    return np.asarray(table[indices])


def read_text_batch(batch: Any, count: int | None) -> list[Array]:
    """A tokenizer's ids and types, and which tokens are real, padded to `count` if given."""
    if not (isinstance(batch, Mapping) and "input_ids" in batch):
        raise InputError(
            f"a text model takes a tokenizer's batch, not {type(batch).__name__}; pass "
            "tokenizer(texts, padding=True)"
        )
    if "position_ids" in batch:
        raise InputError("position_ids are not supported; leave them out")
    ids = as_numbers(batch["input_ids"], "input_ids (pad them to one length)")
    kinds = as_numbers(batch.get("token_type_ids", 0 * ids), "token_type_ids")
    real = as_numbers(batch.get("attention_mask", np.ones(ids.shape)), "attention_mask") != 0
    whole = all(np.isrealobj(x) and not (x % 1).any() for x in (ids, kinds))
    if not (whole and ids.ndim in (1, 2) and ids.shape == kinds.shape == real.shape):
        raise InputError(
            "a batch's ids, types and mask must be rows of whole numbers, of one shape"
        )
    if not real[..., 0].all() or (real[..., 1:] > real[..., :-1]).any():
        raise InputError("a text must start with a real token; pad on the right")
    longest, count = real.sum(axis=-1).max(), count or ids.shape[-1]
    if longest > count:
        raise InputError(
            f"a text has {longest} tokens, and the program takes {count}; shorten it, or compile "
            "for more tokens"
        )
    padding = [(0, 0)] * (ids.ndim - 1) + [(0, max(count - ids.shape[-1], 0))]
    parts = ids.astype(np.int64), kinds.astype(np.int64), real
    return [np.pad(part, padding)[..., :count] for part in parts]
