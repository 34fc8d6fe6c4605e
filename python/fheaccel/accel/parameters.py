"""A chip's own parameters, which only a trace can take: its word size, levels and digits."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from fheaccel.accel.chip import Parameters
from fheaccel.params import bootstrap_levels
from fheaccel.params.bootstrap_levels import PRECISE, BootstrapSizes, UpperLevels
from fheaccel.params.chain import Basis, Chain, Decomposition, primes_from
from fheaccel.params.integer_levels import BFV, BGV, extracted_digits
from fheaccel.params.parameters import CKKS, Params
from fheaccel.support.caching import cached_property

_STAND_IN_BITS = 24
# What our own bootstrap spends on a matrix, in bits, on the way down and on the way up.
_LOWER_MATRIX_BITS, _UPPER_MATRIX_BITS = 30, 45


@dataclass(frozen=True)
class WordChain(Chain):
    """A modulus is whole words, and one shorter limb for what is left over. So a level that is not
    a whole number of words rescales by dropping limbs and adding one.

    The primes stand in for ones of those sizes. They only decide which constants vanish.
    """

    word_bits: int
    leftovers: tuple[int, ...]  # The sizes of the small primes, in the order of their indices.
    most_limbs: int  # Digits may be wider while the special limbs fit within this.

    def basis(self, bits: int) -> Basis:
        words, rest = divmod(bits, self.word_bits)
        whole = range(len(self.small), len(self.small) + words)
        return (*whole, self.leftovers.index(rest)) if rest else tuple(whole)

    def modulus(self, basis: Iterable[int]) -> int:
        indices = list(basis)
        bits = sum(self.leftovers[i] if i < len(self.small) else self.word_bits for i in indices)
        return self.product(indices) << bits >> _STAND_IN_BITS * len(indices)

    def decompose(self, basis: Basis, ranks: int = 1) -> Decomposition:
        return _decompose(self, basis, ranks)


@lru_cache(maxsize=1 << 12)
def _decompose(chain: WordChain, basis: Basis, ranks: int) -> Decomposition:
    room = chain.most_limbs - len(basis)
    width = chain.digit_limbs
    if room > width:
        width = math.ceil(len(basis) / math.ceil(len(basis) / room))
    digits: dict[int, Basis] = defaultdict(tuple)
    for rank in range(ranks):
        for place, prime in enumerate(prime for prime in basis if prime % ranks == rank):
            # Digits of another width need keys of their own.
            digits[(width << 16) + place // width * ranks + rank] += (prime,)
    special = chain.special_basis(min(width, len(basis), len(chain.special)))
    return Decomposition(tuple(digits), tuple(digits.values()), basis, special, ranks)


@dataclass(frozen=True)
class _Sizes(BootstrapSizes):
    to_slots_steps: tuple[int, ...] = ()

    def upper(self, log_n: int, slots: int, output_bits: int) -> UpperLevels:
        reduction = self.reduction(output_bits)
        steps = self.to_slots_steps[: len(bootstrap_levels.to_slots_groups(slots))]
        to_slots = tuple(itertools.accumulate(steps, initial=reduction[0]))[:0:-1]
        return UpperLevels(to_slots, steps[1:], reduction)


@dataclass(frozen=True, repr=False)
class ChipParams(Params):
    _sizes: _Sizes | None

    @cached_property
    def bootstrap_sizes(self) -> BootstrapSizes:
        assert self._sizes
        return self._sizes

    @property
    def extraction_step(self) -> int:
        return self.scale_bits

    @property
    def is_own(self) -> bool:
        return False

    def __repr__(self) -> str:
        chain = self.chain
        assert isinstance(chain, WordChain)
        top = self.levels[-1].bits
        if self._sizes:
            top = self._sizes.last_steps(top)[0]
            top = self._sizes.upper(self.log_n, self.slots, top).to_slots[0]
        elif self.bootstrap:
            top += extracted_digits(self.log_n) * self.scale_bits
        split = chain.decompose(chain.basis(top))
        return (
            f"{self.scheme.upper()}, N = 2^{self.log_n}, {self.depth} levels of "
            f"{self.scale_bits} bits{' after a bootstrap' * self.bootstrap}; at the top "
            f"{len(split.basis)} limbs of {chain.word_bits} bits, in {len(split.digits)} digits "
            f"with {len(split.special)} special"
        )


def chip_params(
    table: Parameters,
    word_bits: int,
    log_n: int,
    depth: int,
    *,
    lowest_levels: int,
    bootstrap: bool = False,
    max_value: float = 1.0,
    scheme: str = CKKS,
    plain_modulus: int = 0,
    raises_first: bool = False,
) -> ChipParams:
    lowest, sizes = lowest_levels * table.level, None
    if bootstrap and scheme == CKKS:
        sizes = replace(_share_out(table, lowest), raises_first=raises_first)
        lowest = lowest if raises_first else sizes.lower[0]
    above = table.bootstrap_levels if scheme == CKKS else extracted_digits(log_n)
    top = (lowest_levels + depth + bootstrap * above) * table.level
    leftovers = sorted({bits % word_bits for bits in range(0, top + 1, table.level)} - {0})
    most_limbs = 0
    if table.digits == "fewest":
        most_limbs = math.ceil(table.levels * table.level / word_bits) + table.digit_limbs
    bottom_limbs = bootstrap * math.ceil(lowest_levels * table.level / word_bits)
    primes = primes_from((1 << _STAND_IN_BITS) - 2, -2)
    specials = max(table.digit_limbs, most_limbs // 2 + 1, bottom_limbs)
    if scheme == BFV:  # Its products borrow them.
        specials = max(specials, math.ceil(top / word_bits))
    elif scheme == BGV and table.bgv_keys == "plain":
        specials = 0
    counts = len(leftovers), top // word_bits, specials
    small, main, special = (tuple(itertools.islice(primes, count)) for count in counts)
    chain = WordChain(
        log_n, small, main, special, table.digit_limbs, word_bits, tuple(leftovers), most_limbs
    )
    fields = depth, table.level, max_value, bootstrap, lowest, chain, sizes
    return ChipParams(*fields, scheme=scheme, plain_modulus=plain_modulus)


def _share_out(table: Parameters, bottom_bits: int) -> _Sizes:
    """Each step of a bootstrap takes a level, and of the rest its share in our own chain."""
    lower = PRECISE.lower_matrices
    upper = bootstrap_levels.TO_SLOTS_MATRICES
    ours = [_LOWER_MATRIX_BITS] * lower + [*PRECISE.reduction_steps]
    ours += [_UPPER_MATRIX_BITS] * upper
    spare = np.rint(np.cumsum([0, *ours]) / sum(ours) * (table.bootstrap_levels - len(ours)))
    steps = tuple(int(1 + extra) * table.level for extra in np.diff(spare))
    levels = tuple(itertools.accumulate(steps[:lower], initial=bottom_bits))[::-1]
    return _Sizes(
        levels, replace(PRECISE, reduction_steps=steps[lower:-upper]), False, steps[-upper:]
    )
