"""Ciphertexts in NumPy, as the manual describes them: their values and levels, the precision that
docs/reference/precision.md states, and the declared limits that they break.
It shares no code with fheaccel.
"""

import math
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Declared:
    """What the user told the library."""

    log_n: int
    depth: int
    bootstrap: bool
    scale_bits: int = 40
    max_value: float = math.inf
    modulus: int = 0
    headroom: int = 0
    rotations: tuple = ()
    examples: int = 0  # If the program is compiled, the first so many samples calibrate it,
    refreshes: bool = False  # and the compiler may have placed bootstraps.

    def step_error(self, slots, magnitude):
        epsilon = 5 * math.sqrt(slots) * 2.0**-self.scale_bits
        largest = np.max(magnitude, axis=-1, keepdims=True)
        return epsilon * (2 ** (self.log_n / 2) + magnitude) + 2.0**-48 * largest

    def bootstrap_error(self, magnitude, bound):
        bound = min(max(bound, 1 / 16), self.max_value)
        beyond = np.where(magnitude > bound, magnitude / bound, 0)
        return bound * (2.0**-17 + 2.0**-19 * beyond**3)


@dataclass(frozen=True, eq=False)
class Vector:
    __array_ufunc__ = None

    declared: Declared
    values: np.ndarray  # A row of slots for each sample.
    length: int
    level: int
    broken: frozenset  # The limits that this value, or one before it, breaks.

    @property
    def slots(self):
        return self.values.shape[1]

    def __add__(self, other):
        return (
            self._sum(other) if isinstance(other, Vector) else self._with_plain(self._shift, other)
        )

    def __mul__(self, other):
        if not isinstance(other, Vector):
            return self._with_plain(self._scale, other)
        return self._product(other)._breaking(broadcast=(self.length == 1) != (other.length == 1))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * (1 / other)

    def __pow__(self, exponent):
        squares = [self]
        while exponent >> len(squares):
            squares.append(squares[-1] * squares[-1])
        first, *rest = (x for bit, x in enumerate(squares) if exponent >> bit & 1)
        return math.prod(rest, start=first)

    def rotate(self, steps):
        declared = self.declared
        row = min(self.slots, 1 << declared.log_n - 1)
        has_key = any((steps - known) % row == 0 for known in (0, *declared.rotations))

        def move(array):
            return np.roll(array.reshape(len(array), -1, row), -steps, 2).reshape(array.shape)

        length = min(self.length + max(-steps, 0) % row, row * math.ceil(self.length / row))
        return replace(self._turn(move, False), length=length)._breaking(
            keys=not (has_key or declared.examples)
        )

    def _breaking(self, **limits):
        return replace(self, broken=self.broken | {name for name, is_so in limits.items() if is_so})

    def _with_plain(self, operation, other):
        plain = np.asarray(other)
        plain = plain.reshape(()) if plain.size == 1 else plain
        differs = plain.size not in (1, self.length)
        return operation(plain)._breaking(length=differs, broadcast=differs and self.length == 1)

    def _summand(self, plain):
        """A number leaves the padding alone."""
        return self._padded(plain if plain.ndim else np.full(self.length, plain))

    def _padded(self, plain):
        zeros = np.zeros(self.slots - plain.size, plain.dtype)
        return np.concatenate([plain, zeros]) if plain.ndim else plain

    def _after(self, others, levels, **fields):
        """The result of an operation on this and the others."""
        operands = self, *others
        level = min(x.level for x in operands) - levels
        if self.declared.examples and self.declared.bootstrap:
            level = self.declared.depth - levels
        length = max(x.length for x in operands)
        broken = frozenset().union(*(x.broken for x in operands))
        result = replace(self, length=length, level=level, broken=broken, **fields)
        return result._breaking(depth=level < 0)

    def _refreshed(self, level):
        depth = self.declared.depth
        result = replace(self, level=depth if level is None else level)
        return result._breaking(depth=result.level > depth and not self.declared.examples)


@dataclass(frozen=True, eq=False)
class Approximate(Vector):
    error: np.ndarray  # The most by which each slot may be off.
    largest_step: float = 0.0  # The most that one operation has added to that.

    @staticmethod
    def encrypt(declared, samples, slots):
        values = np.pad(samples, [(0, 0), (0, slots - samples.shape[1])])
        blank = Approximate(declared, values, samples.shape[1], declared.depth, frozenset(), None)
        return blank._step([], 0, values, 0)

    @property
    def range(self):
        """What calibration gives it."""
        largest = np.abs(self.values[: self.declared.examples]).max()
        return 2 * largest or min(self.declared.max_value, 1)

    def conjugate(self):
        return self._turn(lambda array: array, True)

    def bootstrap(self, bound=1.0, level=None):
        bound = max(bound, self.range) if self.declared.examples else bound
        error = self._operand_error() + self._bootstrap_error(bound)
        result = self._step([], 0, self.values, error, 16)._refreshed(level)
        own = self.declared.bootstrap_error(0, bound)
        result = replace(result, largest_step=max(result.largest_step, float(own)))
        return result._breaking(bound=np.abs(self.values).max() > bound)

    def select(self, other, bit):
        error = self._operand_error() + 2 * other._operand_error()
        values = (self if bit else other).values + 0 * (self.values + other.values)
        return self._step([other], 0, values, error, 32)

    def _sum(self, other):
        error = self._operand_error() + other._operand_error()
        return self._step([other], 0, self.values + other.values, error)

    def _shift(self, plain):
        padded = self._summand(plain)
        error = self._operand_error() + self._step_error(np.atleast_1d(padded))
        result = self._step([], 0, self.values + padded, error)
        return result._breaking(max_value=np.abs(plain).max() > self.declared.max_value)

    def _product(self, other):
        a, b = self._operand_error(), other._operand_error()
        error = a * np.abs(other.values) + b * np.abs(self.values) + a * b
        error += 2 * max(self.largest_step, other.largest_step)
        return self._step([other], 1, self.values * other.values, error)

    def _scale(self, plain):
        is_whole = not plain.ndim and plain.dtype.kind != "c" and plain == np.rint(plain)
        padded = self._padded(plain)
        error = self._operand_error() * np.maximum(np.abs(padded), 1)
        error += 2.0**-48 * np.abs(plain).max() * np.abs(self.values)
        result = self._step([], 1 - is_whole, self.values * padded, error)
        largest = 2**53 if is_whole else max(self.declared.max_value, 2**20)
        return result._breaking(factor=np.abs(plain).max() > largest)

    def _turn(self, move, conjugates):
        values = move(self.values.conj() if conjugates else self.values)
        return self._step([], 0, values, move(self._operand_error()), 16)

    def _step_error(self, values):
        return self.declared.step_error(self.slots, np.abs(values))

    def _bootstrap_error(self, bound):
        return self.declared.bootstrap_error(np.abs(self.values) + self.error, bound)

    def _operand_error(self):
        error = self.error + self._step_error(self.values)
        if self.declared.refreshes:
            error += self._bootstrap_error(self.range) + 16 * self._step_error(self.values)
        return error

    def _step(self, others, levels, values, error, units=1):
        error = error + units * self._step_error(values)
        own = units * self.declared.step_error(self.slots, np.zeros(1)).item()
        step = max(own, *(x.largest_step for x in (self, *others)))
        result = self._after(others, int(levels), values=values, error=error, largest_step=step)
        largest = np.abs(values).max()
        if self.declared.examples:
            result = result._breaking(range=largest > result.range)
            largest = max(largest, result.range)
        return result._breaking(max_value=largest > self.declared.max_value)


@dataclass(frozen=True, eq=False)
class Exact(Vector):
    growth: int  # Of the noise since the last multiplication.

    @staticmethod
    def encrypt(declared, samples, slots):
        values = np.pad(samples, [(0, 0), (0, slots - samples.shape[1])]).astype(object)
        modulus, length = declared.modulus, samples.shape[1]
        result = Exact(declared, values % modulus, length, declared.depth, frozenset(), 1)
        return result._breaking(plain_modulus=np.abs(samples).max() >= modulus)

    def conjugate(self):
        rows = self.slots >> self.declared.log_n
        return self._turn(lambda array: np.roll(array, rows * self.slots // 2, 1), True)

    def bootstrap(self, bound=1.0, level=None):
        return self._step([], 0, self.values, 1)._spending(self)._refreshed(level)

    def select(self, other, bit):
        values = (self if bit else other).values
        return self._step([other], 0, values, self.growth + 2 * other.growth + 2)

    def _sum(self, other):
        return self._step([other], 0, self.values + other.values, self.growth + other.growth)

    def _shift(self, plain):
        return self._step([], 0, self.values + self._summand(plain).astype(object), self.growth)

    def _product(self, other):
        return self._step([other], 1, self.values * other.values, 1)._spending(self, other)

    def _scale(self, plain):
        values = self.values * self._integers(plain)
        if not plain.ndim:
            size = min(sign * int(plain) % self.declared.modulus for sign in (1, -1))
            if size <= 16:
                return self._step([], 0, values, self.growth * max(size, 1))
        return self._step([], 1, values, 1)._spending(self)

    def _turn(self, move, conjugates):
        return self._step([], 0, move(self.values), self.growth + 1)

    def _integers(self, plain):
        return self._padded(plain).astype(object)

    def _spending(self, *operands):
        return self._breaking(headroom=max(x.growth for x in operands) > 2**self.declared.headroom)

    def _step(self, others, levels, values, growth):
        values = values % self.declared.modulus
        result = self._after(others, levels, values=values, growth=growth)
        return result._breaking(headroom=growth > 4**self.declared.headroom)


@dataclass(frozen=True)
class Bit:
    """In GSW."""

    bit: int

    def select(self, if_one, if_zero):
        return if_one.select(if_zero, self.bit)

    def __mul__(self, x):
        return self.select(x, x * 0)
