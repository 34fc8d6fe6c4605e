"""What a client and a server send each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fheaccel.api import origins
from fheaccel.compiler.executor import Ports
from fheaccel.compiler.transit import trimmed
from fheaccel.core.chain import Level
from fheaccel.core.errors import MismatchError
from fheaccel.core.params import Params

# The level and the slots of each ciphertext of each port.
Forms: TypeAlias = Sequence[Sequence[tuple[Level, int]]]


@dataclass(frozen=True, eq=False, repr=False)
class EncryptedBatch:
    """A program's inputs or its results, on their way between client and server."""

    params: Params
    _secret_id: str
    _program_id: str
    _samples: tuple[Ports, ...]  # For each run of the program, which may take several.
    _is_result: bool
    _count: int | None  # None for one sample without a batch dimension.

    def __len__(self) -> int:
        return self._count or 1

    def __repr__(self) -> str:
        samples = f"{len(self)} sample{'s' * (len(self) > 1)}"
        return f"EncryptedBatch({'results' if self._is_result else 'inputs'} of {samples})"

    def _answered(self, results: Sequence[Ports]) -> EncryptedBatch:
        runs = ([[trimmed(x, self.params) for x in port] for port in run] for run in results)
        return replace(self, _samples=tuple(runs), _is_result=True)

    def _require(self, program_id: str, is_result: bool, forms: Forms, per_run: int) -> None:
        name = f"the batch{origins.cite(self)}"
        if self._program_id != program_id:
            raise MismatchError(
                f"{name} belongs to another program; encrypt with a Client of this program's spec"
            )
        if self._is_result != is_result:
            held, cure = (
                ("results", "decrypt them")
                if self._is_result
                else ("inputs", "give them to the server")
            )
            raise MismatchError(f"{name} holds the program's {held}; {cure}")
        found = ([[(x.level, x.slots) for x in port] for port in run] for run in self._samples)
        if len(self._samples) != -(-len(self) // per_run) or any(run != forms for run in found):
            raise MismatchError(f"{name} does not have its program's ciphertexts; make it again")
