"""Validated parameters, and the search that makes them from what a user asks for."""

from __future__ import annotations

import math
import numbers
from dataclasses import KW_ONLY, dataclass, field, replace

from fheaccel.params import integer_levels
from fheaccel.params.bootstrap_levels import BootstrapSizes, Recipe
from fheaccel.params.chain import (
    BOTTOM_SPECIAL,
    LEAST_BASE_BITS,
    MAIN_BITS,
    Chain,
    LeanChain,
    Level,
    cheapest_lowest,
    span,
)
from fheaccel.params.integer_levels import BFV, BGV
from fheaccel.params.integer_shapes import MAX_PLAIN_MODULUS, Request
from fheaccel.params.security import MAX_LOG_PQ
from fheaccel.params.shapes import Shape, digit_widths, fastest_secure
from fheaccel.support.caching import cached_property
from fheaccel.support.errors import ParameterError
from fheaccel.support.interface import interface

CKKS = "ckks"
SCALE_BITS = range(30, 61, 5)
MAX_DEPTH = 64
# An overflow wraps around, and decryption sees it unless it lands within max_value again. That is
# likeliest for a constant vector, which is a single coefficient: one in 2^(bits - 1). The fewer are
# for a depth that fits no secure ring with more.
_GUARD_BITS = (41, 12)
# Below this, the key to a bootstrap's sparse secret is too large a modulus for that secret. Here it
# has little to spare, so we take it only when it is asked for.
_LEAST_BOOTSTRAP_LOG_N = 15
MAX_MESSAGE_BITS = 85
_MAX_HEADROOM = 40
# Weights run at the lowest two levels, which have room for a finer scale. The upper gets half.
_LEAN_LIFT_BITS = 4


@interface(
    "bfv bgv bootstrap ckks depth log_n log_pq max_value plain_modulus scale_bits scheme secure "
    "slots"
)
@dataclass(frozen=True, repr=False)
class Params:
    """Encryption parameters. Make them with `Params.ckks`, `Params.bgv` or `Params.bfv`.

    Attributes:
        scheme: "ckks", "bgv" or "bfv".
        depth: The multiplications in a row, or those that a bootstrap leaves.
        bootstrap: Whether ciphertexts can be bootstrapped.
        log_n: The ring's degree, as a power of two.
        slots: The values in one ciphertext: half that degree.
        scale_bits: For CKKS, the bits of fixed-point precision, before noise.
        max_value: For CKKS, the largest magnitude that a slot may hold.
        plain_modulus: The modulus of exact integers, or 0 for CKKS.
    """

    depth: int
    scale_bits: int  # What a multiplication takes of the modulus.
    max_value: float
    bootstrap: bool
    lowest_bits: int
    chain: Chain
    _: KW_ONLY
    scheme: str = CKKS
    plain_modulus: int = 0  # For CKKS, which has none.
    # From a file, so that whoever uses them may never have asked for `insecure`.
    is_foreign: bool = field(default=False, compare=False, metadata={"stored": False})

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
        """The fastest 128-bit parameters for real and complex numbers.

        Args:
            depth: The multiplications in a row. With `bootstrap`, those left after one.
            scale_bits: 30, 35, ... 60. At N = 2^16 a product errs by about 2^(17 - scale_bits).
            max_value: The largest magnitude in any slot at any time. At most 2^(85 - scale_bits).
            log_n: The ring's degree, as a power of two from 10 to 16. By default the fastest.
            digits: The most key-switching digits. More need a smaller modulus and larger keys; 128
                give one for each limb. By default the fastest.
            bootstrap: Whether to allow bootstraps, which take N = 2^16.
            insecure: Allows less than 128-bit security, for tests.

        Returns:
            The parameters.

        Raises:
            FheError: If no such parameters exist, or none are secure.
        """
        return ckks_params(depth, scale_bits, max_value, log_n, digits, bootstrap, insecure)

    @staticmethod
    def bgv(
        depth: int,
        plain_modulus: int | None = None,
        *,
        headroom: int | None = None,
        log_n: int | None = None,
        digits: int | None = None,
        bootstrap: bool = False,
        insecure: bool = False,
    ) -> Params:
        """The fastest 128-bit parameters for exact integers in BGV, which multiplies quickly.

        Args:
            depth: The multiplications in a row.
            plain_modulus: A prime below 2^40 that is 1 modulo 2N. By default 65537.
            headroom: The bits by which sums and small factors may grow the noise between two
                multiplications, and after the last twice as many. By default 6, or as many as fit.
            log_n: The ring's degree, as a power of two from 10 to 16. By default the fastest.
            digits: The most key-switching digits. More need a smaller modulus and larger keys; 128
                give one for each limb. By default the fastest.
            bootstrap: Whether to allow bootstraps. A ciphertext then holds one bit.
            insecure: Allows less than 128-bit security, for tests.

        Returns:
            The parameters.

        Raises:
            FheError: If no such parameters exist, or none are secure.
        """
        if plain_modulus is None:
            plain_modulus = 2 if bootstrap is True else 65537
        options = headroom, log_n, digits, bootstrap, insecure
        return _integer_params(BGV, depth, plain_modulus, *options)

    @staticmethod
    def bfv(
        depth: int,
        plain_modulus: int = 65537,
        *,
        headroom: int | None = None,
        log_n: int | None = None,
        digits: int | None = None,
        base_bits: int | None = None,
        insecure: bool = False,
    ) -> Params:
        """The fastest 128-bit parameters for exact integers in BFV, which goes deeper in one ring.

        Args:
            depth: The multiplications in a row.
            plain_modulus: A prime below 2^40 that is 1 modulo 2N. By default 65537.
            headroom: The bits by which sums and small factors may grow the noise between two
                multiplications, and after the last twice as many. By default 6, or as many as fit.
            log_n: The ring's degree, as a power of two from 10 to 16. By default the fastest.
            digits: The most key-switching digits. More need a smaller modulus and larger keys; 128
                give one for each limb. By default the fastest.
            base_bits: From 4 to 30, in place of `digits`. Keys then have no special modulus, and a
                key switch splits each limb in base 2^base_bits. A smaller base adds less noise, and
                takes longer.
            insecure: Allows less than 128-bit security, for tests.

        Returns:
            The parameters.

        Raises:
            FheError: If no such parameters exist, or none are secure.
        """
        if base_bits is not None:
            base_bits = _whole_number("base_bits", base_bits, range(LEAST_BASE_BITS, MAIN_BITS + 1))
            if digits is not None:
                raise ParameterError("digits and base_bits are two kinds of key switch; give one")
        options = headroom, log_n, digits, False, insecure, base_bits or 0
        return _integer_params(BFV, depth, plain_modulus, *options)

    @property
    def is_lean(self) -> bool:
        return isinstance(self.chain, LeanChain)

    def with_digit_limbs(self, count: int) -> Params:
        return replace(self, chain=replace(self.chain, digit_limbs=count))

    @property
    def log_n(self) -> int:
        return self.chain.log_n

    @property
    def slots(self) -> int:
        return 1 if self.plain_modulus == 2 else 1 << (self.log_n - 1)

    @property
    def log_pq(self) -> float:
        """The size in bits of all the primes that any key is published under."""
        return self.chain.log_pq

    @property
    def secure(self) -> bool:
        """Whether these parameters give 128-bit security against classical attacks."""
        has_sparse_secret = self.bootstrap and self.scheme == CKKS
        is_too_small = has_sparse_secret and self.log_n < _LEAST_BOOTSTRAP_LOG_N
        return self.log_pq <= MAX_LOG_PQ[self.log_n] and not is_too_small

    def __repr__(self) -> str:
        levels = f"{self.depth} levels{' after a bootstrap' if self.bootstrap else ''}"
        unit = f"modulo {t}" if (t := self.plain_modulus) else f"scale 2^{self.scale_bits}"
        return (
            f"{self.scheme.upper()}, N = 2^{self.log_n}, {levels}, {unit}, "
            f"log PQ = {self.log_pq:.0f}, {'128-bit security' if self.secure else 'INSECURE'}"
        )

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        if self.plain_modulus:
            chain, squares = self.chain, self.scheme == BGV
            bits = [self.lowest_bits + self.scale_bits * i for i in range(self.depth, -1, -1)]
            # BFV's products need the message to be the top digits, as this scale makes it.
            scale = -chain.product(chain.basis(bits[0]))
            return tuple(
                integer_levels.descend(chain, bits, scale, self.plain_modulus, squares)[::-1]
            )
        lift = _LEAN_LIFT_BITS * isinstance(self.chain, LeanChain)
        bottom = Level(self.lowest_bits, 2.0 ** (self.scale_bits + lift))
        return self.chain.ladder(bottom, [self.scale_bits] * self.depth)

    @cached_property
    def bootstrap_sizes(self) -> BootstrapSizes:
        recipe = Recipe.of(self.scale_bits, isinstance(self.chain, LeanChain))
        return BootstrapSizes(recipe.lower(self.lowest_bits), recipe)

    @property
    def extraction_step(self) -> int:
        """The size of the levels in a BGV bootstrap."""
        return integer_levels.bootstrap_step(self.log_n)

    @property
    def is_own(self) -> bool:
        """Or else an accelerator's, whose levels and matrices are taken as its paper has them."""
        return True


def ckks_params(
    depth: int,
    scale_bits: int,
    max_value: float,
    log_n: int | None = None,
    digits: int | None = None,
    bootstrap: bool = False,
    insecure: bool = False,
    is_lean: bool = False,
) -> Params:
    depth = _whole_number("depth", depth, range(MAX_DEPTH + 1))
    scale_bits = _whole_number("scale_bits", scale_bits, SCALE_BITS)
    largest = 2.0 ** (MAX_MESSAGE_BITS - scale_bits)
    if not (isinstance(max_value, numbers.Real) and 0 < max_value <= largest):
        raise ParameterError(
            f"max_value is {max_value!r}; at scale_bits={scale_bits} it must be above 0 and at "
            f"most {largest:.3g}, so scale the data down or lower scale_bits"
        )
    rings, digits = _ring_options(log_n, digits, bootstrap, insecure)

    message_bits = scale_bits + math.log2(max(max_value, 1))
    recipe, lift = Recipe.of(scale_bits, is_lean), _LEAN_LIFT_BITS * is_lean
    if bootstrap and log_n is None:
        rings = [ring for ring in rings if ring > _LEAST_BOOTSTRAP_LOG_N]

    def options(guard_bits: int) -> dict[Shape, int]:
        lowest = recipe.lowest_bits(scale_bits, max_value)
        if not bootstrap:
            lowest = cheapest_lowest(message_bits + lift + guard_bits, scale_bits, depth)
        levels = [lowest + scale_bits * level for level in range(depth + 1)]
        sizes = BootstrapSizes(recipe.lower(lowest), recipe) if bootstrap else None
        found = (shape for ring in rings for shape in _shapes(ring, levels, digits, sizes))
        return {replace(shape, is_lean=is_lean): lowest for shape in found}

    for guard_bits in _GUARD_BITS:
        if shape := fastest_secure(shapes := options(guard_bits)):
            break
    else:
        shapes = options(_GUARD_BITS[0]) if insecure else shapes
        largest_ring = [shape for shape in shapes if shape.log_n == rings[-1]]
        if not insecure:
            raise _insecure(min(largest_ring, key=lambda shape: shape.special), digits, CKKS)
        shape = min(largest_ring, key=Shape.cost)
    lowest = shapes[shape]
    return Params(depth, scale_bits, float(max_value), bool(bootstrap), lowest, shape.chain())


def _integer_params(
    scheme: str,
    depth: int,
    plain_modulus: int,
    headroom: int | None,
    log_n: int | None,
    digits: int | None,
    bootstrap: bool,
    insecure: bool,
    base_bits: int = 0,
) -> Params:
    depth = _whole_number("depth", depth, range(MAX_DEPTH + 1))
    modulus = _whole_number("plain_modulus", plain_modulus, range(2, MAX_PLAIN_MODULUS))
    if headroom is not None:
        headroom = _whole_number("headroom", headroom, range(_MAX_HEADROOM + 1))
    rings, digits = _ring_options(log_n, digits, bootstrap, insecure)
    if bootstrap and modulus != 2:
        raise ParameterError(
            f"a BGV bootstrap refreshes one bit, not integers modulo {modulus}; use "
            "plain_modulus=2, or a greater depth in place of bootstrap"
        )
    request = Request(
        scheme, depth, modulus, rings, digits, headroom, bootstrap, insecure, base_bits
    )
    shape, sizes = request.choose()
    if not (insecure or shape.is_secure()):
        raise _insecure(shape, digits, scheme)
    fields = depth, sizes.step, modulus - 1.0, bool(bootstrap), sizes.lowest, shape.chain()
    return Params(*fields, scheme=scheme, plain_modulus=modulus)


def _ring_options(
    log_n: int | None, digits: int | None, bootstrap: bool, insecure: bool
) -> tuple[list[int], int | None]:
    if insecure not in (False, True) or bootstrap not in (False, True):
        raise ParameterError("insecure and bootstrap must each be True or False")
    rings = [*MAX_LOG_PQ] if log_n is None else [_whole_number("log_n", log_n, range(10, 17))]
    return rings, digits if digits is None else _whole_number("digits", digits, range(1, 129))


def ckks_levels(log_n: int, levels: list[int], sizes: BootstrapSizes | None) -> list[int]:
    """The sizes of the user's levels, and of all that any bootstrap to them passes through."""
    if not sizes:
        return levels
    plans = (sizes.upper(log_n, 1 << bits, output) for bits in range(log_n) for output in levels)
    return [*sizes.lower, *(bits for plan in plans for bits in plan.to_slots + plan.reduction)]


def _shapes(
    log_n: int, levels: list[int], digits: int | None, sizes: BootstrapSizes | None
) -> list[Shape]:
    main, small = span(ckks_levels(log_n, levels, sizes))
    widths, least = digit_widths(main + small, digits), BOTTOM_SPECIAL if sizes else 1
    return [Shape(log_n, main, small, max(width, least), width) for width in widths]


def _insecure(shape: Shape, digits: int | None, scheme: str) -> ParameterError:
    cures = [f"lower depth or {'scale_bits' if scheme == CKKS else 'plain_modulus'}"]
    if shape.log_n < max(MAX_LOG_PQ):
        cures.append("raise log_n")
    elif scheme == CKKS:
        cures.append("bootstrap at a lower depth")
    if digits is not None:
        cures.append("allow more digits")
    return ParameterError(
        f"insecure parameters: they need a modulus of {math.ceil(shape.chain().log_pq)} bits, "
        f"and N = 2^{shape.log_n} allows {MAX_LOG_PQ[shape.log_n]} at 128-bit security; "
        f"{', '.join(cures)}, or for a test pass insecure=True"
    )


def _whole_number(name: str, value: object, allowed: range) -> int:
    if isinstance(value, numbers.Integral) and int(value) in allowed:
        return int(value)
    kind = "a whole number" if allowed.step == 1 else f"a multiple of {allowed.step}"
    raise ParameterError(f"{name} is {value!r}; use {kind} from {allowed[0]} to {allowed[-1]}")
