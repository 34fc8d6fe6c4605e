"""The C++ runtime; its headers in csrc/runtime document these."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

from fheaccel.core.arrays import Array

class CudaDevice:
    name: str
    free_bytes: int
    total_bytes: int
    problem: str

class CudaStatus:
    built: bool
    devices: list[CudaDevice]
    problem: str

class Ring:
    log_n: int
    primes: list[int]
    device: str
    description: str
    reserved_bytes: int
    @staticmethod
    def cpu(log_n: int, primes: Sequence[int], threads: int, instruction_set: str, /) -> Ring: ...
    @staticmethod
    def cuda(log_n: int, primes: Sequence[int], device: int, /) -> Ring: ...
    def synchronize(self) -> None: ...

class Poly:
    ring: Ring
    basis: list[int]
    size: int
    @overload
    def __init__(self, ring: Ring, /) -> None: ...
    @overload
    def __init__(self, ring: Ring, basis: Sequence[int], residues: Array, /) -> None: ...
    def select(self, basis: Sequence[int], /) -> Poly: ...
    def to(self, ring: Ring, /) -> Poly: ...
    def residues(self) -> Array: ...

class Traffic:
    calls: int
    polynomials: int
    bytes: int

class Communicator:
    rank: int
    size: int
    traffic: dict[str, Traffic]

class Term:
    def __init__(self, x: Poly | None, y: Poly | int = 1, galois: int = 1) -> None: ...

_Messages: TypeAlias = list[tuple[int, Array]]

class HostCommunicator(Communicator):
    def __init__(
        self, rank: int, size: int, start: Callable[[_Messages, _Messages], Callable[[], None]], /
    ) -> None: ...

class Team:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, link: Communicator, ranks: Sequence[int], /) -> None: ...

class Move:
    def __init__(
        self, held: Poly, basis: Sequence[int], source: Sequence[int], target: Sequence[int], /
    ) -> None: ...

class Spread:
    def __init__(self, team: Team, by_ring: bool, shared: Sequence[int], /) -> None: ...

class KeyUse:
    def __init__(self, key: Sequence[Sequence[Poly]], galois: int, result: int, /) -> None: ...

class KeySwitch:
    def __init__(
        self,
        operands: Sequence[Poly],
        uses: Sequence[Sequence[KeyUse]],
        digits: Sequence[Sequence[int]],
        basis: Sequence[int],
        special: Sequence[int],
        addends: Callable[[], Sequence[Sequence[Term]]],
        target: Sequence[int] | None,
        /,
    ) -> None: ...

def cuda_status() -> CudaStatus: ...
def cpu_instruction_sets() -> list[str]: ...
def ntt(coefficients: Poly, /) -> Poly: ...
def inverse_ntt(values: Poly, /) -> Poly: ...
def sum_products(
    ring: Ring, basis: Sequence[int], sums: Sequence[Sequence[Term]], factor: int = 1
) -> list[Poly]: ...
def mod_up(
    polys: Sequence[Poly],
    digits: Sequence[Sequence[int]],
    basis: Sequence[int],
    spread: Spread = ...,
) -> list[Poly]: ...
def mod_switch(
    polys: Sequence[Poly],
    source: Sequence[int],
    target: Sequence[int],
    spread: Spread = ...,
    factor: int = 1,
) -> list[Poly]: ...
def broadcast(team: Team, job: KeySwitch, /) -> list[Poly]: ...
def ring(team: Team, job: KeySwitch, /) -> list[Poly]: ...
def input_broadcast(team: Team, job: KeySwitch, /) -> list[Poly]: ...
def output_aggregation(team: Team, job: KeySwitch, /) -> list[Poly]: ...
def redistribute(link: Communicator, moves: Sequence[Move], /) -> list[Poly]: ...
def sample_uniform(ring: Ring, basis: Sequence[int], seed: bytes, stream: int, /) -> Poly: ...
def sample_small(
    ring: Ring, basis: Sequence[int], seed: bytes, thresholds: Sequence[int], /
) -> Poly: ...
def chacha20_block(seed: bytes, counter: int, nonce: Sequence[int], /) -> bytes: ...
def roots_of_unity() -> Array: ...
def from_coefficients(ring: Ring, basis: Sequence[int], rows: Array, /) -> list[Poly]: ...
def encode(ring: Ring, basis: Sequence[int], rows: Array, scale: float, /) -> list[Poly]: ...
def coefficients_to_slots(coefficients: Array, /) -> Array: ...
