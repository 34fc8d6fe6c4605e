"""What a client and a server send each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fheaccel.api import origins
from fheaccel.graph.executor import Ports
from fheaccel.params.chain import Level
from fheaccel.params.parameters import Params
from fheaccel.support.errors import MismatchError
from fheaccel.support.interface import interface

# The level and the slots of each ciphertext of each port.
Forms: TypeAlias = Sequence[Sequence[tuple[Level, int]]]


@dataclass(frozen=True)
class Cursor:
    """Where a batch stands in a generation."""

    conversation: str
    step: int  # The prompt's is 0.
    is_last: bool


@interface("params")
@dataclass(frozen=True, eq=False, repr=False)
class EncryptedBatch:
    """A program's inputs or its results, on their way between client and server. Its `len` is the
    number of samples.

    Attributes:
        params: Their encryption parameters.
    """

    params: Params
    secret_id: str
    program_id: str
    samples: tuple[Ports, ...]  # For each run of the program, which may take several.
    is_result: bool
    count: int | None  # None for one sample without a batch dimension.
    cursor: Cursor | None = None

    def __len__(self) -> int:
        return self.count or 1

    def __repr__(self) -> str:
        samples = f"{len(self)} sample{'s' * (len(self) > 1)}"
        return f"EncryptedBatch({'results' if self.is_result else 'inputs'} of {samples})"

    def answered(self, results: Sequence[Ports]) -> EncryptedBatch:
        return replace(self, samples=tuple(results), is_result=True)

    def split(self, runs: int, per_run: int) -> Iterator[EncryptedBatch]:
        """Into batches of at most so many runs."""
        for first in range(0, len(self.samples), runs):
            count = self.count and min(self.count - first * per_run, runs * per_run)
            yield replace(self, samples=self.samples[first : first + runs], count=count)

    def require(self, program_id: str, is_result: bool, forms: Forms, per_run: int) -> None:
        name = f"the batch{origins.cite(self)}"
        if self.program_id != program_id:
            raise MismatchError(
                f"{name} belongs to another program; encrypt with a Client of this program's spec"
            )
        if self.is_result != is_result:
            held, cure = (
                ("results", "decrypt them")
                if self.is_result
                else ("inputs", "give them to the server")
            )
            raise MismatchError(f"{name} holds the program's {held}; {cure}")
        found = ([[(x.level, x.slots) for x in port] for port in run] for run in self.samples)
        if len(self.samples) != -(-len(self) // per_run) or any(run != forms for run in found):
            raise MismatchError(f"{name} does not have its program's ciphertexts; make it again")
