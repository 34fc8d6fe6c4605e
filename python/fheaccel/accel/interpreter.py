"""Runs a schedule's instruction streams on real limbs, cycle by cycle.

It follows docs/internals/projection.md and knows nothing of the scheduler, so an instruction that
comes too soon reads a wrong limb.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from fheaccel import _native as native
from fheaccel.support.arrays import Array
from fheaccel.support.errors import ChipError

_QUOTIENT_BITS = 56

Place: TypeAlias = tuple[int, str]  # A chip, and a register, a buffer's slot or an address.


@dataclass(frozen=True)
class _Content:
    words: Array
    whole: int  # The cycle after its last word is written.
    prime: int | None = None  # In a conversion buffer.


class Interpreter:
    def __init__(self, ring: native.Ring, given: Callable[[int, int], Array | None]) -> None:
        """`given` has what a chip's memory holds at an address from the start."""
        self._ring, self._given, self._primes = ring, given, ring.primes
        self._contents: dict[Place, _Content] = {}
        self._read_until: dict[Place, int] = defaultdict(int)

    def run(self, streams: Sequence[str]) -> None:
        """One for each chip, and last for a switch."""
        busy_until: dict[Place, int] = defaultdict(int)
        writes: list[tuple[int, int, Place, _Content]] = []
        lines = heapq.merge(*map(_parse, streams, range(len(streams))), key=lambda line: line[0])
        for order, (start, cycles, ready, chip, (unit, *instruction)) in enumerate(lines):
            while writes and writes[0][0] <= start:
                self._write(*heapq.heappop(writes))
            pipeline = (-1 if unit.startswith("link") else chip), unit
            if start < busy_until[pipeline]:
                raise ChipError(f"{unit} of chip {chip} is still busy in cycle {start}")
            busy_until[pipeline] = start + cycles
            if instruction != ["trn"]:
                opcode, target, *operands = instruction
                name, _, peer = target.partition("@")
                words, prime = self._execute(opcode, operands, chip, start, start + cycles)
                content = _Content(words, ready + cycles, prime)
                heapq.heappush(writes, (ready, order, (int(peer or chip), name), content))
        while writes:
            self._write(*heapq.heappop(writes))

    def memory(self, chip: int, address: int) -> Array:
        stored = self._contents.get((chip, f"m{address}"))
        words = stored.words if stored else self._given(chip, address)
        if words is None:
            raise ChipError(f"m{address} of chip {chip} is read before it is stored")
        return words

    def _write(self, cycle: int, _: int, place: Place, content: _Content) -> None:
        # A buffer has one port, so there a write cannot even follow a reader.
        if (cycle + 1 if content.prime is not None else content.whole) <= self._read_until[place]:
            raise ChipError(f"the write of cycle {cycle} overtakes a reader of {place[1]}")
        self._contents[place] = content

    def _read(self, chip: int, name: str, until: int) -> _Content:
        if name.startswith("m"):
            return _Content(self.memory(chip, int(name[1:])), 0)
        content = self._contents.get((chip, name))
        if content is None or until < content.whole:
            raise ChipError(f"{name} of chip {chip} is read before it is written")
        self._read_until[chip, name] = max(self._read_until[chip, name], until)
        return content

    def _execute(
        self, opcode: str, operands: list[str], chip: int, start: int, until: int
    ) -> tuple[Array, int | None]:
        if opcode in ("load", "store"):
            return self._read(chip, operands[0], until).words, None
        if opcode == "bcw":
            name, _, origin = operands[0].partition("%q")
            return self._read(chip, name, until).words, int(origin)
        prime = int(operands.pop()[1:])
        q = self._primes[prime]
        if opcode == "bcr":
            factors = [int(factor[1:]) for factor in operands[1:]]
            slots = [self._read(chip, f"{operands[0]}.{i}", until) for i in range(len(factors))]
            if start < max(slot.whole for slot in slots):
                raise ChipError(f"{operands[0]} of chip {chip} is read while it is written")
            return self._convert(slots, factors, q), None

        def value(operand: str) -> Array:
            if operand.startswith("#"):
                return np.full(1 << self._ring.log_n, int(operand[1:]))
            name, _, origin = operand.partition("%q")
            words = self._read(chip, name, until).words
            return self._convert([_Content(words, 0, int(origin))], [1], q) if origin else words

        a, *others = map(value, operands)
        match opcode:
            case "gen" | "send":
                return a, None
            case "add":
                result = a + others[0]
            case "sub":
                result = a - others[0]
            case "mul" | "mac":
                result = a * others[0] + sum(others[1:])
            case "aut":
                result = a[_permutation(int(others[0][0]), self._ring.log_n)]
            case "ntt" | "intt":
                transform = native.ntt if opcode == "ntt" else native.inverse_ntt
                poly = transform(native.Poly(self._ring, [prime], a[None] % q))
                result = poly.residues()[0].astype(np.int64) * (others[0] if others else 1)
            case _:
                raise ChipError(f"there is no instruction {opcode!r}")
        return result % q, None

    def _convert(self, sources: Sequence[_Content], factors: Sequence[int], q: int) -> Array:
        """Each factor is the same multiple of the other sources' primes, so the first one times its
        own prime takes their whole product away."""
        moduli = [self._primes[source.prime or 0] for source in sources]
        fractions = (
            s.words * ((1 << _QUOTIENT_BITS) // m) for s, m in zip(sources, moduli, strict=True)
        )
        quotient = sum(fractions, np.int64(1) << _QUOTIENT_BITS - 1) >> _QUOTIENT_BITS
        terms = (source.words * factor % q for source, factor in zip(sources, factors, strict=True))
        return np.asarray((sum(terms) - quotient * (factors[0] * moduli[0] % q)) % q)


def _parse(stream: str, chip: int) -> Iterator[tuple[int, int, int, int, list[str]]]:
    for line in stream.splitlines()[1:]:
        start, cycles, ready, *rest = line.split()
        yield int(start), int(cycles), int(ready), chip, rest


@cache
def _permutation(galois: int, log_n: int) -> Array:
    """Word i is the value at the root's power 2 * reverse(i) + 1."""
    indices = np.arange(1 << log_n)
    reverse = sum((indices >> bit & 1) << (log_n - 1 - bit) for bit in range(log_n))
    return np.asarray(np.asarray(reverse)[(2 * reverse + 1) * galois % (2 << log_n) >> 1])
