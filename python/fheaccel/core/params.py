"""Validated parameters, and the search that makes them from what a user asks for."""

from __future__ import annotations

import hashlib
import math
import numbers
from dataclasses import astuple, dataclass
from functools import cached_property

from fheaccel.core import bootstrap_levels
from fheaccel.core.bootstrap_levels import BootstrapSizes
from fheaccel.core.chain import MAIN_BITS, SMALL_BITS, Chain, Level, prime_counts, span
from fheaccel.core.cost import key_switch_cost
from fheaccel.core.errors import ParameterError
from fheaccel.core.security import MAX_LOG_PQ

SCALE_BITS = range(30, 61, 5)
MAX_DEPTH = 64
# An overflow wraps around, and decryption sees it unless it lands within max_value again. That is
# likeliest for a constant vector, which is a single coefficient: about one in 2^11.
_GUARD_BITS = 12
_MAX_MESSAGE_BITS = 85


@dataclass(frozen=True, repr=False)
class Params:
    """Encryption parameters. Make them with `Params.ckks`."""

    depth: int
    scale_bits: int
    max_value: float
    bootstrap: bool
    _lowest_bits: int
    _chain: Chain

    @staticmethod
    def ckks(
        depth: int,
        *,
        scale_bits: int = 40,
        max_value: float = 64,
        log_n: int | None = None,
        digits: int | None = None,
        bootstrap: bool = False,
        insecure: bool = False,
    ) -> Params:
        """The fastest parameters that allow `depth` multiplications at 128-bit security.

        No slot may ever exceed `max_value`. With `bootstrap`, `depth` is what a bootstrap leaves.
        `log_n` fixes the ring degree and `digits` the key-switching digits, of which 128 give one
        for each limb. `insecure=True` lifts the security check, for tests.
        """
        depth = _whole_number("depth", depth, range(MAX_DEPTH + 1))
        scale_bits = _whole_number("scale_bits", scale_bits, SCALE_BITS)
        largest = 2.0 ** (_MAX_MESSAGE_BITS - scale_bits)
        if not (isinstance(max_value, numbers.Real) and 0 < max_value <= largest):
            raise ParameterError(
                f"max_value is {max_value!r}; at scale_bits={scale_bits} it must be above 0 and at "
                f"most {largest:.3g}, so scale the data down or lower scale_bits"
            )
        if insecure not in (False, True) or bootstrap not in (False, True):
            raise ParameterError("insecure and bootstrap must each be True or False")
        rings = [*MAX_LOG_PQ] if log_n is None else [_whole_number("log_n", log_n, range(10, 17))]
        if digits is not None:
            digits = _whole_number("digits", digits, range(1, 129))

        message_bits = scale_bits + math.log2(max(max_value, 1))
        lowest = _lowest_bits(depth, scale_bits, message_bits, bootstrap)
        levels = [lowest + scale_bits * level for level in range(depth + 1)]
        shapes = [shape for ring in rings for shape in _shapes(ring, levels, digits, bootstrap)]
        shapes.sort(key=_Shape.cost)
        chain = next(filter(None, (shape.secure_chain() for shape in shapes)), None)
        if chain is None:
            largest_ring = [shape for shape in shapes if shape.log_n == rings[-1]]
            if not insecure:
                raise _insecure(min(largest_ring, key=lambda shape: shape.special), digits)
            chain = largest_ring[0].chain()
        return Params(depth, scale_bits, float(max_value), bool(bootstrap), lowest, chain)

    @property
    def log_n(self) -> int:
        return self._chain.log_n

    @property
    def slots(self) -> int:
        return 1 << (self.log_n - 1)

    @property
    def log_pq(self) -> float:
        """The size in bits of all the primes that any key is published under."""
        return _log_pq(self._chain)

    @property
    def secure(self) -> bool:
        """Whether these parameters give 128-bit security."""
        return self.log_pq <= MAX_LOG_PQ[self.log_n]

    def __repr__(self) -> str:
        levels = f"{self.depth} levels{' after a bootstrap' if self.bootstrap else ''}"
        return (
            f"CKKS, N = 2^{self.log_n}, {levels}, scale 2^{self.scale_bits}, "
            f"log PQ = {self.log_pq:.0f}, {'128-bit security' if self.secure else 'INSECURE'}"
        )

    @cached_property
    def _levels(self) -> tuple[Level, ...]:
        bottom = Level(self._lowest_bits, 2.0**self.scale_bits)
        return self._chain.ladder(bottom, [self.scale_bits] * self.depth)

    @cached_property
    def _bootstrap_sizes(self) -> BootstrapSizes:
        return BootstrapSizes.below(self._lowest_bits)

    @cached_property
    def _fingerprint(self) -> str:
        return hashlib.sha256(repr(astuple(self)).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class _Shape:
    """A chain's prime counts."""

    log_n: int
    main: int
    small: int
    special: int
    digit_limbs: int

    def cost(self) -> float:
        limbs = self.main + self.small
        digits = math.ceil(limbs / self.digit_limbs)
        return key_switch_cost(limbs, digits, self.digit_limbs) * (1 << self.log_n)

    def chain(self) -> Chain:
        return Chain.generate(self.log_n, self.main, self.small, self.special, self.digit_limbs)

    def secure_chain(self) -> Chain | None:
        # Primes are within half a bit of their nominal size; most shapes fail without any.
        if (MAIN_BITS - 0.5) * (self.main + self.special) + (SMALL_BITS - 0.5) * self.small > (
            MAX_LOG_PQ[self.log_n]
        ):
            return None
        chain = self.chain()
        return chain if _log_pq(chain) <= MAX_LOG_PQ[self.log_n] else None


def _log_pq(chain: Chain) -> float:
    return math.log2(math.prod(chain.primes))


def _lowest_bits(depth: int, scale_bits: int, message_bits: float, bootstrap: bool) -> int:
    if bootstrap:
        step = bootstrap_levels.to_coefficients_step(message_bits)
        return bootstrap_levels.BOTTOM_BITS + bootstrap_levels.TO_COEFFICIENTS_MATRICES * step

    def limbs(lowest: int) -> float:
        levels = range(lowest, lowest + scale_bits * depth + 1, scale_bits)
        possible = all(prime_counts(bits)[0] >= 0 for bits in levels)
        return sum(span(levels)) if possible else math.inf

    least = 5 * math.ceil((message_bits + _GUARD_BITS) / 5)
    return min(range(least, least + MAIN_BITS, 5), key=limbs)


def _shapes(log_n: int, levels: list[int], digits: int | None, bootstrap: bool) -> list[_Shape]:
    if bootstrap:
        sizes = BootstrapSizes.below(levels[0])
        plans = [
            sizes.upper(log_n, 1 << log_slots, output)
            for log_slots in range(log_n)
            for output in levels
        ]
        levels = [
            *sizes.lower,
            *(bits for plan in plans for bits in plan.to_slots + plan.reduction),
        ]
    main, small = span(levels)
    counts = [digits] if digits else range(1, main + small + 1)
    widths = sorted({math.ceil((main + small) / count) for count in counts})
    # A raised polynomial is one digit, as large as the bottom.
    least = sum(prime_counts(bootstrap_levels.BOTTOM_BITS)) if bootstrap else 1
    return [_Shape(log_n, main, small, max(width, least), width) for width in widths]


def _insecure(shape: _Shape, digits: int | None) -> ParameterError:
    cures = ["lower depth or scale_bits"]
    if shape.log_n < max(MAX_LOG_PQ):
        cures.append("raise log_n")
    else:
        cures.append("bootstrap at a lower depth")
    if digits is not None:
        cures.append("allow more digits")
    return ParameterError(
        f"insecure parameters: they need a modulus of {math.ceil(_log_pq(shape.chain()))} bits, "
        f"and N = 2^{shape.log_n} allows {MAX_LOG_PQ[shape.log_n]} at 128-bit security; "
        f"{', '.join(cures)}, or for a test pass insecure=True"
    )


def _whole_number(name: str, value: object, allowed: range) -> int:
    if isinstance(value, numbers.Integral) and int(value) in allowed:
        return int(value)
    kind = "a whole number" if allowed.step == 1 else f"a multiple of {allowed.step}"
    raise ParameterError(f"{name} is {value!r}; use {kind} from {allowed[0]} to {allowed[-1]}")
