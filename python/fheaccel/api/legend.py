"""What a program's numbers stand for, so that a client can give photos or text, and read labels."""

from __future__ import annotations

from dataclasses import dataclass

from fheaccel.core.arrays import Array


@dataclass(frozen=True)
class Pictures:
    """A photo's central square, with each colour from 0 to 1 and then standardised."""

    side: int
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Texts:
    tokenizer: Array  # The bytes of its tokenizer.json.


@dataclass(frozen=True)
class Legend:
    inputs: Pictures | Texts | None = None  # Without either, arrays.
    labels: tuple[str, ...] = ()  # Of a classifier's logits.
