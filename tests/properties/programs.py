"""A random program for each seed: parameters, inputs, and lines of Python."""

import math
import random
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

import fheaccel as fa
from tests.properties.reference import Approximate, Bit, Declared, Exact

# So many seeds in a row share their parameters, and so their keys.
FAMILY = 4
# This share of the programs may break the limits that they declare.
_RECKLESS = 0.12
# Primes that are 1 modulo 2^15.
_MODULI = [65537, 65537, 163841, 786433, 1073643521, 4293918721, 1099510054913]


@dataclass(frozen=True)
class Family:
    scheme: str
    options: tuple
    declared: Declared

    def params(self):
        return getattr(fa.Params, self.scheme)(**dict(self.options))

    def __str__(self):
        options = ", ".join(f"{name}={value!r}" for name, value in self.options)
        return f"fa.Params.{self.scheme}({options}), rotations={self.declared.rotations}"


@dataclass
class Program:
    family: Family
    declared: Declared
    slots: int
    inputs: dict = field(default_factory=dict)  # A row for each sample.
    constants: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)  # The expression for each name.
    outputs: list = field(default_factory=list)

    def run(self, names):
        """Every value by its name, from the inputs' own."""
        names = {"streams": fa.streams, **self.constants, **names}
        for name, expression in self.lines.items():
            names[name] = eval(expression, names)
        return {name: names[name] for name in (*self.inputs, *self.lines)}

    def in_the_clear(self):
        kind = Exact if self.declared.modulus else Approximate
        inputs = {n: kind.encrypt(self.declared, x, self.slots) for n, x in self.inputs.items()}
        return self.run({**inputs, "zero": Bit(0), "one": Bit(1)})

    def __str__(self):
        with np.printoptions(threshold=6, edgeitems=2, precision=4, linewidth=200):
            arrays = [f"{n} = {x!r}" for n, x in (self.inputs | self.constants).items()]
        mode = "compiled" if self.declared.examples else f"slots={self.slots}"
        lines = [f"{name} = {expression}" for name, expression in self.lines.items()]
        return "\n".join([f"{self.family}, {mode}", *arrays, *lines, f"return {self.outputs}"])


@lru_cache(maxsize=1)
def _family(index, is_small):
    rng = random.Random(f"family {index}")
    scheme = rng.choices(["ckks", "bgv", "bfv"], [4, 1, 1])[0]
    bootstrap = rng.random() < {"ckks": 0.2, "bgv": 0.08, "bfv": 0}[scheme]
    log_n = rng.choices([10, 11, 12, 13], [24, 4, 1, 1] if not bootstrap else [12, 1, 0, 0])[0]
    options = {
        "depth": rng.choice([0, 1, 1, 2, 2, 3, 4] if bootstrap else [0, 1, 2, 3, 4, 5, 6, 8, 12]),
        "log_n": 10 if is_small else log_n,
        "digits": rng.choice([None, None, 1, 2, 3, 5, *[128] * (not bootstrap)]),
        "insecure": True,
    }
    if scheme == "ckks":
        bits = rng.choice([30, 35, 40, 40, 45, 50, 55, 60])
        most = 2.0 ** (85 - bits)
        max_value = rng.choice([64, 64, 64, 4, 1, 0.01, 1000, most, most ** rng.random()])
        own = {"scale_bits": bits, "max_value": max_value}
    else:
        own = {"headroom": rng.choice([6, 6, 6, 0, 1, 2, 3, 4, 10, 20])}
        options["plain_modulus"] = 2 if bootstrap else rng.choice(_MODULI)
        if scheme == "bfv" and rng.random() < 0.25:
            options |= {"digits": None, "base_bits": rng.randint(4, 30)}
    options |= own | ({"bootstrap": True} if bootstrap else {})
    ring = 1 << options["log_n"] - 1
    steps = [1, -1, 2, -3, 4, 7, ring // 2, ring, 1 - ring, rng.randint(-3 * ring, 3 * ring)]
    declared = Declared(
        options["log_n"],
        options["depth"],
        bootstrap,
        modulus=options.get("plain_modulus", 0),
        rotations=tuple(rng.sample(steps, 3)),
        **own,
    )
    return Family(scheme, tuple(options.items()), declared)


def is_quick(seed):
    declared = _family(seed // FAMILY, True).declared
    return 0 < declared.depth <= 5 and not declared.bootstrap


def generate(seed, is_small=False):
    """A small one has the least ring."""
    return _Writer(seed, _family(seed // FAMILY, is_small)).program


class _Writer:
    """Tries random lines on the values in the clear, and keeps those that suit."""

    def __init__(self, seed, family):
        self.rng, self.arrays = random.Random(f"program {seed}"), np.random.default_rng(seed)
        rng, declared = self.rng, family.declared
        self.is_reckless, self.is_complex = rng.random() < _RECKLESS, rng.random() < 0.3
        slots = 1 if declared.modulus == 2 else 1 << declared.log_n - 1
        if rng.random() < 0.4:
            examples = rng.choice([1, 1, 2, 3, 5])
            declared = replace(declared, examples=examples, refreshes=declared.bootstrap)
        elif rng.random() < 0.7:
            slots = 1 << rng.randint(0, slots.bit_length() - (declared.modulus <= 2))
        self.program = program = Program(family, declared, slots)
        self.longest = rng.choice([slots, 1 << rng.randrange(slots.bit_length())])
        for index in range(rng.randint(1, 3)):
            program.inputs[f"x{index}"] = self._input()
        self.values = program.in_the_clear()
        wanted = rng.randint(1, 9 if declared.bootstrap else 14)
        for _ in range(8 * wanted):
            if len(program.lines) < wanted:
                self._try(self._expression())
        used = re.findall(r"w\d+", " ".join(program.lines.values()))
        program.constants = {name: program.constants[name] for name in used}
        names = list(self.values)
        program.outputs = [names[-1], *rng.choices(names, k=rng.randint(0, 2))]

    def _try(self, expression):
        program, name = self.program, f"v{len(self.program.lines)}"
        names = {"streams": fa.streams, "zero": Bit(0), "one": Bit(1)}
        with np.errstate(all="ignore"):
            x = eval(expression, names | program.constants | self.values)
        is_wanted = self.is_reckless if x.broken else self._is_telling(x)
        if not is_wanted or "broadcast" in x.broken:  # The tests of arrays have those.
            return
        if program.declared.modulus or np.abs(x.values).max() < 1e20:
            program.lines[name], self.values[name] = expression, x

    def _is_telling(self, x):
        """Whether the stated precision would tell a right result from a wrong one."""
        if self.program.declared.modulus:
            return True
        size = max(np.abs(x.values).max(), min(self.program.declared.max_value, 1) / 16)
        return x.error.max() < size / 128

    def _expression(self):
        rng, declared, names = self.rng, self.program.declared, list(self.values)
        x, y = (rng.choice(names[-2:] if rng.random() < 0.6 else names) for _ in range(2))
        plain, steps, whole = (
            partial(self._plain, self.values[x].length),
            self._steps,
            rng.randint(-4, 4),
        )
        forms = [
            (3, lambda: f"{x} * {y}"),
            (3, lambda: f"{x} {rng.choice('+-')} {y}"),
            (3, lambda: f"{x} {rng.choice('+-**')} {plain()}"),
            (2, lambda: f"{plain()} {rng.choice('+-*')} {x}"),
            (1, lambda: rng.choice([f"-{x}", f"{x} * {whole}", f"{x} * 16"])),
            (1, lambda: f"{x} ** {rng.randint(1, 9)}"),
            (1, lambda: f"{plain()} * {x} * {x} + {plain()} * {y} + {plain()}"),
            (2, lambda: f"{x}.rotate({steps()})"),
            (1, lambda: f"{x}.conjugate()"),
            (1, lambda: f"{x}.rotate({steps()}) + {plain()} + {whole} * {y}.rotate({steps()})"),
            (1, lambda: f"sum({x}.rotate(k) for k in {[steps() for _ in range(3)]}) - {y}"),
            (1, lambda: f"sum(streams(lambda i: ({x} + i) * {y}, {rng.randint(1, 3)}))"),
            (not declared.modulus, lambda: f"{x} / {plain(has_zeros=False)}"),
            (0.4 * (not declared.examples), lambda: f"{self._bit()}.select({x}, {y})"),
            (0.2 * (not declared.examples), lambda: f"{self._bit()} * {x}"),
            (declared.bootstrap * (2 if declared.examples else 6), lambda: self._bootstrap(x)),
        ]
        weights, writers = zip(*forms, strict=True)
        return rng.choices(writers, weights)[0]()

    def _bit(self):
        return self.rng.choice(["zero", "one"])

    def _steps(self):
        declared = self.program.declared
        if self.rng.random() < 0.8:
            return self.rng.choice([*declared.rotations, 0])
        return self.rng.randint(-20, 20)

    def _bootstrap(self, name):
        rng, declared = self.rng, self.program.declared
        level = rng.choice([None, None, rng.randint(0, declared.depth + 1)])
        if declared.modulus:
            return f"{name}.bootstrap(level={level})"
        largest = float(np.abs(self.values[name].values).max()) or 1e-9
        bound = rng.choice([1.0, *(largest * x for x in (1, 1, 1.5, 30, 10 ** -rng.uniform(0, 3)))])
        return f"{name}.bootstrap({bound!r}, {level})"

    def _plain(self, length, has_zeros=True):
        rng, modulus = self.rng, self.program.declared.modulus
        if rng.random() < 0.4:
            values = self._array(1, length, self._magnitude(1.0))[0]
            name = f"w{len(self.program.constants)}"
            self.program.constants[name] = values if has_zeros else np.where(values, values, 1)
            return name
        if modulus:
            huge = rng.randint(-(2**70), 2**70)
            return f"({rng.choice([0, 1, 17, -17, modulus - 1, modulus, huge, huge % modulus])})"
        number = rng.choice([0.5, 2.0, 0.001, 0.0 if has_zeros else 1.0, *[rng.uniform(-2, 2)] * 4])
        number *= self._magnitude(1.0) * (rng.choice([1, 1j, 0.6 - 0.8j]) if self.is_complex else 1)
        return f"({number!r})"

    def _input(self):
        rng, declared = self.rng, self.program.declared
        most = declared.max_value / (2 if declared.examples else 1)
        magnitude = min(self._magnitude(min(most, 1.0)), most * (1 - 1e-15 * self.is_complex))
        if self.is_reckless and rng.random() < 0.05:
            magnitude = 1.5 * most
        samples = self._array(max(declared.examples, 1), self._length(), magnitude)
        if not declared.examples:
            return samples
        # One more sample is not among the examples.
        return np.vstack(
            [samples, samples[:1] if declared.modulus else samples[:1] * self._stray()]
        )

    def _stray(self):
        return self.rng.uniform(0, 3 if self.is_reckless else 1)

    def _length(self):
        return self.rng.choice([self.longest, self.rng.randint(1, self.longest)])

    def _magnitude(self, usual):
        if self.program.declared.modulus or self.rng.random() < 0.75:
            return usual
        most = self.program.declared.max_value
        return self.rng.choice([most, math.sqrt(most), 10 ** self.rng.uniform(-8, 7)])

    def _array(self, rows, length, magnitude):
        shape, modulus = (rows, length), self.program.declared.modulus
        uniform = self.arrays.uniform(-1, 1, shape)
        spike = np.eye(1, length, self.rng.randrange(length)) * np.sign(uniform)
        kinds = [np.ones(shape), 0 * uniform, spike, np.sign(uniform), np.abs(uniform), uniform**9]
        array = self.rng.choice(kinds) if self.rng.random() < 0.45 else uniform
        if modulus:
            return np.rint(array * self.rng.choice([1, modulus // 2, modulus - 1])).astype(np.int64)
        if self.is_complex and self.rng.random() < 0.6:
            turns = self.rng.choice([1, self.arrays.uniform(0, 4, shape)])
            array = array * 1j**turns
        return array * magnitude
