"""Buys precision until a program meets its error bound on the calibration data, or refuses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.api.program import Program
from fheaccel.api.verdict import Verdict
from fheaccel.graph import operations, ops
from fheaccel.graph.source import Source, Tuning, outlier
from fheaccel.params.parameters import SCALE_BITS
from fheaccel.support.arrays import Array
from fheaccel.support.errors import CompileError, RangeError

DEFAULT_SHARE = 0.005
_EMPTY = 1e-6  # A range below this share of the values' size is only their rounding.
_LEAST_PROBABLE = 0.1
_MOST_STRAINED = 2.0  # Times the bound, for an input beyond the calibration's that passes.
_LEAST_ROOM = 1.5  # Of the bound over the error, once no more precision can be bought.
_MOST_ATTEMPTS = 7
_MOST_WORK = 3e9  # In operations on slots: some seconds of simulation.
_LEAST_ROWS, _STRAINED_ROWS = 2, 256
_CORNERS_SHARE = 0.8  # Of the error that is aimed at. The rest is for noise.
_COARSER = (64.0, 8.0)  # Times the usual tolerance. It takes such a step to save a level.
# A comparison is within its gap on a few rows, by chance. Those raise, and so are never wrong.
_MOST_UNDECIDED = 0.125


@dataclass(frozen=True)
class _Trial:
    """A program, simulated on calibration rows."""

    program: Program
    rows: Array
    errors: list[Array]  # For each output, each row's largest. It is infinite if the row raises.
    shares: Array  # For each row, the largest error over its bound.
    place: str  # Where a row left its range.
    strained: float  # The same for inputs beyond the calibration's that pass, times the aim.

    @property
    def worst(self) -> float:
        return max(float(self.shares.max()), self.strained)


def _larger_scale(trial: _Trial, noise: float) -> int:
    """`noise` is over the aim."""
    params, steps = trial.program.params, math.ceil(math.log2(noise / 0.125) / 5)
    # A lean bootstrap's precision does not follow the scale bit for bit, and a false alarm does not
    # tell how much noise there is.
    if params.is_lean and (params.bootstrap or math.isinf(trial.worst)):
        steps = 1
    return min(params.scale_bits + 5 * steps, max(SCALE_BITS))


def default_bound(outputs: Array, are_probabilities: bool) -> float:
    parts = np.concatenate([outputs.real, outputs.imag]) if np.iscomplexobj(outputs) else outputs
    low, high = np.percentile(parts, [5, 95])
    if are_probabilities:  # Those of a rare class are nearly all zero.
        return DEFAULT_SHARE * float(max(high - low, _LEAST_PROBABLE * parts.max(), _EMPTY))
    if high - low > _EMPTY * (size := max(-low, high)):
        return DEFAULT_SHARE * float(high - low)
    return DEFAULT_SHARE * float(size or np.abs(parts).max() or 1.0)


def checked(
    source: Source,
    build: Callable[[ops.Graph], Program],
    max_error: float | None,
    has_params: bool,
) -> Program:
    """A `max_error` of 0 has the default bound, and spends none of the slack."""
    return _Search(source, build, max_error, has_params).run()


class _Search:
    def __init__(
        self,
        source: Source,
        build: Callable[[ops.Graph], Program],
        max_error: float | None,
        has_params: bool,
    ) -> None:
        self._source, self._build = source, build
        self._asked, self._has_params = max_error, has_params
        outputs = list(zip(source.outputs, source.finishes, strict=True))
        self._bounds = [max_error or default_bound(x, bool(finish)) for x, finish in outputs]
        # A sigmoid hides an error where it is flat, and the next input may be where it is steep.
        self._slopes = [ops.STEEPEST[finish] for finish in source.finishes]
        # Fresh inputs err more than the worst of a few values did.
        values = min(len(source.batches[0]) * math.sqrt(size) for size in source.sizes)
        self._aim = 1 / (2 + 4 / math.sqrt(values))

    def run(self) -> Program:
        pairs = zip(self._bounds, self._slopes, strict=True)
        errors = tuple(_CORNERS_SHARE * self._aim * bound / slope for bound, slope in pairs)
        tuning = Tuning(errors, spends_slack=self._asked != 0, is_wide=True)
        trial, tuning = self._first(tuning)
        if self._asked and self._source.approximates and trial.worst < self._aim / 8:
            trial = self._coarser(trial, tuning)
        elif trial.worst > self._aim:
            trial = self._finer(trial, tuning)
        if trial.shares.max() > max(self._aim, 1 / _LEAST_ROOM):
            raise self._refusal(trial)
        if (strained := trial.strained / self._aim) > _MOST_STRAINED:
            raise CompileError(
                f"inputs a little beyond the calibration data err by {strained:.2g} times the "
                f"bound even at the best precision; {self._wider_bound(trial)}, or normalise the "
                "largest values"
            )
        bound = max(self._bounds)
        return replace(trial.program, max_error=bound if math.isfinite(bound) else None)

    def _first(self, tuning: Tuning) -> tuple[_Trial, Tuning]:
        """Wide ranges, or fine ReLUs, may take more levels than the user's parameters have."""
        narrow = replace(tuning, is_wide=False)
        for each in (tuning, narrow) if self._source.approximates else ():
            with suppress(CompileError):
                return self._attempt(each), each
        plain = replace(narrow, errors=None)
        return self._attempt(plain), plain

    def _coarser(self, trial: _Trial, tuning: Tuning) -> _Trial:
        slack = self._aim / 2 / (trial.worst or 1e-30)
        for factor in dict.fromkeys(min(slack, most) for most in _COARSER):
            with suppress(CompileError):
                other = self._attempt(replace(tuning, tolerance=factor))
                if other.worst <= self._aim and _cost(other.program) < _cost(trial.program):
                    return other
        return trial

    def _finer(self, best: _Trial, tuning: Tuning) -> _Trial:
        tried = {tuning}
        options = self._options(best, tuning)
        while best.worst > self._aim and options and len(tried) < _MOST_ATTEMPTS:
            if (option := options.pop(0)) in tried:
                continue
            tried.add(option)
            with suppress(CompileError):
                trial = self._attempt(option)
                if trial.worst < 0.9 * best.worst or math.isinf(best.worst):
                    best = trial
                    options = self._options(best, option) if best.worst > self._aim else []
        return best

    def _options(self, trial: _Trial, tuning: Tuning) -> list[Tuning]:
        """The likeliest cure first. Noise wants a larger scale, and the rest finer polynomials."""
        exact = self._simulated(trial.program, is_noisy=False).worst / self._aim
        noise = min(trial.worst / self._aim - exact if math.isfinite(exact) else 0, 2.0**20)
        finer = larger = tuning
        if self._source.approximates and exact > 0.6:
            factor = min(max(1.5 * exact, 1.5), 64)
            errors = tuning.errors and tuple(each / factor for each in tuning.errors)
            finer = replace(tuning, errors=errors, tolerance=tuning.tolerance / (2 * factor))
        if not self._has_params and noise > 0.5:
            larger = replace(tuning, scale_bits=_larger_scale(trial, noise))
        both = replace(finer, scale_bits=larger.scale_bits)
        narrow = [replace(finer, is_wide=False)] * self._source.approximates
        return [both, finer, larger, *narrow]

    def _attempt(self, tuning: Tuning) -> _Trial:
        graph = self._source.graph(tuning)
        program = self._build(replace(graph, scale_bits=max(graph.scale_bits, tuning.scale_bits)))
        return self._simulated(program)

    def _simulated(self, program: Program, is_noisy: bool = True) -> _Trial:
        total = len(self._source.batches[0])
        affordable = int(_MOST_WORK / _work(program))
        count = min(max(affordable, _LEAST_ROWS), total)
        rows = np.unique(np.linspace(0, total - 1, count).round().astype(int))
        inputs = [batch[rows] for batch in self._source.batches]
        verdict, _ = program.judge(inputs, is_noisy)
        undecided = self._source.compares and verdict.unsound.mean() <= _MOST_UNDECIDED
        found = self._errors(verdict.values, self._source.results(rows))
        if program.step:
            found, verdict = self._with_a_step(program.step, rows, verdict, found, is_noisy)
        errors = [np.where(verdict.unsound, 0.0 if undecided else np.inf, x) for x in found]
        shares = [
            np.where(np.isinf(x), x, x / min(bound, 1e300))
            for x, bound in zip(errors, self._bounds, strict=True)
        ]
        strained = self._strained(program, is_noisy) if affordable >= 2 * _STRAINED_ROWS else 0.0
        return _Trial(program, rows, errors, np.max(shares, axis=0), verdict.place, strained)

    def _with_a_step(
        self, step: Program, rows: Array, prompt: Verdict, errors: list[Array], is_noisy: bool
    ) -> tuple[list[Array], Verdict]:
        """Each text that has room goes on by a token, and answers for that step too."""
        continued = self._source.continued(rows)
        assert continued and prompt.state is not None
        going, inputs, exact = continued
        verdict, _ = step.judge(inputs, is_noisy, prompt.state[:, going])
        worst, unsound = errors[0].copy(), prompt.unsound.copy()
        worst[going] = np.maximum(worst[going], self._errors(verdict.values, [exact])[0])
        unsound[going] |= verdict.unsound
        return [worst], replace(prompt, unsound=unsound, place=prompt.place or verdict.place)

    def _strained(self, program: Program, is_noisy: bool) -> float:
        if not (strained := self._source.strained(_STRAINED_ROWS)):
            return 0.0
        (inputs, exact), rows = strained, np.arange(_STRAINED_ROWS)
        while rows.size:
            try:
                verdict, _ = program.judge([x[rows] for x in inputs], is_noisy)
            except RangeError as refusal:
                rows = np.delete(rows, refusal.samples or slice(None))
                continue
            found = self._errors(verdict.values, [y[rows] for y in exact])
            shares = [x[~verdict.unsound] / y for x, y in zip(found, self._bounds, strict=True)]
            return self._aim * float(np.nan_to_num(shares).max(initial=0))
        return 0.0

    def _errors(self, ours: Sequence[Array], theirs: Sequence[Array]) -> list[Array]:
        """For each output, each row's largest."""
        with np.errstate(all="ignore"):
            return [
                slope * np.abs(x - y).reshape(len(x), -1).max(axis=1)
                for x, y, slope in zip(ours, theirs, self._slopes, strict=True)
            ]

    def _refusal(self, trial: _Trial) -> CompileError:
        at = int(trial.shares.argmax())
        pairs = zip(trial.errors, self._bounds, strict=True)
        error, bound = max(((x[at], bound) for x, bound in pairs), key=lambda x: x[0] / x[1])
        row = f"calibration row {trial.rows[at]}"
        cures = ["leave params out"] * self._has_params
        if math.isinf(error):
            where = f" at {trial.place}" if trial.place else ""
            cause = f"{row} cannot be computed: errors take it out of range{where}"
            cures += ["normalise the values before that"]
            if trial.place.endswith(ops.THRESHOLD):
                cause = f"{row}, like too many others, is too near {trial.place} to be decided"
                cures = ["keep values away from it, or use a smooth step such as a sigmoid"]
        else:
            asked = f"max_error={bound:g}" if self._asked else f"the default bound of {bound:.2g}"
            layer = max(trial.program.graph.layers, key=lambda x: x.error or 0, default=None)
            most = f", mostly from {layer.name}" if layer and layer.error else ""
            cause = (
                f"even at the best precision {row} errs by {error:.2g}{most}, and {asked} must "
                "leave room for other inputs"
            )
            cures += [self._wider_bound(trial)]
        if found := outlier(self._source.batches):
            cause, cures = f"{cause}: {found}, far from all the others", ["remove it", *cures]
        return CompileError(f"{cause}; {', or '.join(cures)}")

    def _wider_bound(self, trial: _Trial) -> str:
        """One that the trial meets, with room for rounding to one digit."""
        largest = max(trial.strained * max(self._bounds), *(x.max() for x in trial.errors))
        return f"pass a max_error of {1.5 * largest / self._aim:.1g} or more"


def _cost(program: Program) -> float:
    return program.needs().elapsed[-1] * program.params.slots


def _work(program: Program) -> float:
    """Of simulating one sample."""

    def passes(operation: ops.Operation) -> int:
        is_dense = isinstance(operation, ops.Linear | ops.Correlate)
        return 1 + 8 * operations.depth(operation) + 32 * is_dense

    steps = program.placement.steps
    return sum(s.node.slots * passes(s.node.operation) for s in steps) / program.placement.samples
