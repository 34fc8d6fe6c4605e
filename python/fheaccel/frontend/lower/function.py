"""Any element-wise function, as polynomials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.polynomial.chebyshev import chebval

from fheaccel.circuits import polynomial
from fheaccel.circuits.approximation.fitting import (
    FINEST_RELU,
    MAX_LEVELS,
    overhang_of,
    relu_stages,
    step_stages,
)
from fheaccel.circuits.approximation.piecewise import Corner
from fheaccel.frontend import approximation, ir
from fheaccel.frontend.approximation import Approximation
from fheaccel.frontend.calibration import Ranges, channel_shares
from fheaccel.frontend.lower.affine import Sum
from fheaccel.frontend.lower.context import Context
from fheaccel.frontend.lower.layout import Packed
from fheaccel.graph import operations, ops
from fheaccel.graph.builder import GraphBuilder, shortest
from fheaccel.passes.splitting import write_stages
from fheaccel.support.arrays import Array
from fheaccel.support.errors import CompileError, ParameterError

_RELU_ERROR = 1e-4  # In slots.
# A feature that was quiet in calibration may yet fire, up to this share of the layer's loudest.
_QUIET_SHARE = 0.5
_REACHES_PER_OCTAVE = 8  # Few distinct ranges, so that few polynomials are fitted.
_OVERSHOOT = 1.001
_MOST_MISFIT = 0.01
_LEAST_GAP = 1e-8
_DOUBTS_IN_A_GAP = 4


def write(context: Context, index: int) -> Packed:
    layer, seen = context.network.layers[index], context.ranges[index]
    assert isinstance(layer.operation, ir.Function)
    operation, span = layer.operation, seen.span("input")
    build, x = context.builder(index), _operand(context, index)
    reaches = _reaches(context, index, x)
    fit = partial(approximation.around_zero, operation.function, span, looseness=context.looseness)
    plans = {reach: fit(reach) for reach in {*reaches}}
    chosen = [plan for reach in reaches if (plan := plans[reach])]
    if len(chosen) < len(reaches):
        chosen = [_around_span(context, index)] * len(reaches)
    examples = np.concatenate(seen.examples).astype(np.float64)
    _require_fit(layer, max(chosen, key=lambda plan: plan.radius), examples)
    has_tokens = context.has_tokens(x.layout)
    shares = 1.0 if has_tokens else channel_shares(context.network, context.ranges, index)
    if _may_widen(x, chosen):
        wider, levels = fit(context.rounded(index, x.proved)), polynomial.depth(chosen[0].series)
        # Where it takes no more levels, a right answer for every input is better than a witness.
        if wider and not wider.corners and polynomial.depth(wider.series) <= levels:
            chosen = [wider] * len(chosen)

    degrees = context.degrees.get(index, operation.degrees)
    usual = _usual(x, chosen, seen, shares)
    jumps = context.doubts.get(index, 0.0), examples
    writers = [_Writer(plan, degrees, y, *jumps) for plan, y in zip(chosen, usual, strict=True)]
    context.compares |= any(corner.jump for plan in chosen for corner in plan.corners)
    # A layer that widens is bootstrapped before it does.
    widens = x.layout.row and len(chosen) > max(len(term.x.nodes) for term in x.terms)
    reserve = max(each.depth for each in writers) + 1 if widens else 0
    inputs = _operands(x, writers, shares, reserve)
    used = x.layout.place(1.0)
    nodes = tuple(
        writer.write(stream, node, mask)
        for stream, (writer, node, mask) in build.each(zip(writers, inputs, used, strict=True))
    )
    units = _by_element(x, [plan.unit for plan in chosen]) * shares
    bound = _OVERSHOOT if any(plan.error for plan in chosen) else 1.0
    return Packed(
        nodes, x.layout, units, bound, max(each.error for each in writers), is_certain=True
    )


def on_interval(
    build: GraphBuilder, x: Packed, plan: Approximation, usual: float
) -> tuple[int, ...]:
    """For slots that hold the elements themselves, before and after."""
    unit, gain = plan.unit, 1 / (plan.radius * plan.room)
    corners = tuple(replace(c, bend=c.bend * unit, jump=c.jump * unit) for c in plan.corners)
    whole = replace(plan, corners=corners, series=plan.series * unit)
    writer = _Writer(whole, FINEST_RELU, usual, 0.0, np.array([0.5]))
    return tuple(
        writer.write(
            build, build.add([build.scale(node, gain)], 1.0, -plan.centre * gain * used), used
        )
        for node, used in zip(x.nodes, x.layout.place(1.0), strict=True)
    )


def _may_widen(x: Sum, chosen: Sequence[Approximation]) -> bool:
    is_one_series = len({*chosen}) == 1 and not (chosen[0].corners or chosen[0].centre)
    has_weights = all(term.linear.mixers for term in x.terms)
    return is_one_series and has_weights and chosen[0].radius < x.proved < 4 * chosen[0].radius


def _usual(
    x: Sum, chosen: Sequence[Approximation], seen: Ranges, shares: Array | float
) -> list[float | None]:
    """For each ciphertext, the share of its range that calibration took. None if that is proved."""
    centre = chosen[0].centre
    sizes = np.maximum(seen.high["input"] - centre, centre - seen.low["input"]) / shares
    least = 0.0 if centre else max(1 / x.margin, 0.5)
    proved = math.inf if centre else x.proved / float(np.min(shares))
    pairs = zip(x.layout.place(sizes).max(axis=1), chosen, strict=True)
    return [
        None if proved <= y.radius else min(max(size / y.radius, least), 1) for size, y in pairs
    ]


def _operand(context: Context, index: int) -> Sum:
    """Features are sorted by their ranges, so that most ciphertexts need a narrower one."""
    (source,) = context.network.layers[index].inputs
    layout, operation = context.layout_of(source), context.network.layers[source].operation
    is_dense = any(linear.mixers for linear in getattr(operation, "maps", ()))
    if is_dense and context.is_deferred(source) and _has_own_ranges(context, index):
        layout = layout.sorted_by(context.ranges[index].peaks("input"))
    return context.sum(source, layout)


def _has_own_ranges(context: Context, index: int) -> bool:
    """For each ciphertext, which only an affine layer can read."""
    layout, readers = (
        context.layout_of(context.network.layers[index].inputs[0]),
        context.readers[index],
    )
    are_affine = all(isinstance(reader.operation, ir.Affine) for reader in readers)
    return (
        bool(layout.row)
        and layout.ciphertexts > 1
        and are_affine
        and len(readers) == context.uses[index]
    )


def _reaches(context: Context, index: int, x: Sum) -> list[float]:
    if not _has_own_ranges(context, index):
        return [x.unit(ceiling=1.0)] * x.layout.ciphertexts
    peaks = x.layout.place(context.ranges[index].peaks("input")).max(axis=1)
    limits = np.maximum(x.margin * peaks, _QUIET_SHARE * x.limit)
    steps = np.ceil(_REACHES_PER_OCTAVE * np.log2(limits))
    return [context.rounded(index, float(2 ** (step / _REACHES_PER_OCTAVE))) for step in steps]


def _around_span(context: Context, index: int) -> Approximation:
    layer = context.network.layers[index]
    assert isinstance(layer.operation, ir.Function)
    low, high = context.ranges[index].span("input")
    # Outwards, where rounding a size up would narrow the span.
    ends = (
        context.rounded(index, end)
        if end * side > 0
        else end and 1 / context.rounded(index, 1 / end)
        for end, side in ((low, -1), (high, 1))
    )
    try:
        return approximation.around_span(
            layer.operation.function, (next(ends), next(ends)), context.looseness
        )
    except ParameterError as refusal:
        raise CompileError(
            f"the inputs of {layer.name} reach from {low:.3g} to {high:.3g}, too wide a range for "
            f"a polynomial ({str(refusal).partition(';')[0]}); normalise them, and keep a divisor "
            "away from zero"
        ) from None


def _require_fit(layer: ir.Layer, plan: Approximation, examples: Array) -> None:
    """A function's value at a single point leaves no trace in a polynomial."""
    assert isinstance(layer.operation, ir.Function)
    numbers = np.unique(getattr(layer.operation.function, "numbers", ()))
    between = (numbers[1:] + numbers[:-1]) / 2
    values = np.r_[examples, between[(examples.min() <= between) & (between <= examples.max())]]
    found = plan.exact((values - plan.centre) / plan.radius)
    if np.abs(found - layer.operation.function(values) / plan.unit).max() > _MOST_MISFIT:
        raise CompileError(
            f"{layer.name} treats one value or a tiny interval apart, as == does, and encrypted "
            "values are approximate; test for a wider interval instead"
        )


def _operands(
    x: Sum, writers: Sequence[_Writer], shares: Array | float, reserve: int
) -> Sequence[int]:
    units = _by_element(x, [each.plan.radius * each.plan.room for each in writers]) * shares
    if not (centre := writers[0].plan.centre):
        return x.write(units, 1.0, reserve=reserve).nodes
    # A bootstrap errs least near zero, so any comes before the shift, which hides small values.
    unshifted = x.write(units, 1 + abs(centre) / float(np.min(units)), reserve=reserve)
    shifts = zip(writers, unshifted.nodes, x.layout.place(-centre / units), strict=True)
    return [
        build.node(ops.Add(shortest(shift)), [node], 1.0, writer.depth)
        for build, (writer, node, shift) in x.build.each(shifts)
    ]


def _by_element(x: Sum, of_ciphertexts: Sequence[float]) -> float | Array:
    return (
        np.array(of_ciphertexts)[x.layout.owners] if np.ptp(of_ciphertexts) else of_ciphertexts[0]
    )


@dataclass(frozen=True)
class _Writer:
    plan: Approximation
    degrees: tuple[int, ...]
    usual: float | None
    doubt: float
    examples: Array

    @property
    def depth(self) -> int:
        corners = MAX_LEVELS * bool(self.plan.corners)
        return max(corners, polynomial.depth(self.plan.series) + (self.plan.room > 1))

    @property
    def error(self) -> float:
        bends = self.plan.room * sum(
            abs(corner.bend) + abs(corner.jump) for corner in self.plan.corners
        )
        coarseness = math.prod(FINEST_RELU) / math.prod(self.degrees)
        return max(self.plan.error + bends * _RELU_ERROR * coarseness, 1e-6)

    def write(self, build: GraphBuilder, x: int, used: Array) -> int:
        """The unused slots hold zero before, and after."""
        series, room, parts = self.plan.series, self.plan.room, []
        constant = used * 0.0
        if self.usual is not None:
            overhang = 0.0 if self.plan.corners else overhang_of(series)
            build.watch(x, self.usual / room, max(1 + overhang, self.usual + _LEAST_GAP) / room)
        for corner in self.plan.corners:
            place = corner.place / room
            if corner.bend:
                past = build.add([x], 1.0, -place * used)
                weight = corner.bend * room
                parts.append(_composite(build, past, relu_stages(self.degrees), weight, True))
            if corner.jump:
                # A value that errors could take across the threshold must fall within the gap.
                stages, gap = step_stages(_DOUBTS_IN_A_GAP * self.doubt / (self.plan.radius * room))
                shift = -place - 2 * gap * self._side_of_ties(corner, gap)
                past = build.add([x], 1.0, np.where(used, shift, 0.5))
                parts.append(_composite(build, past, stages, corner.jump / 2, False))
                _watch_sign(
                    build.named(build.name + ops.THRESHOLD), parts[-1], abs(corner.jump) / 2
                )
                constant = constant - corner.jump / 2 * (1 - used)
        size = float(np.abs(chebval(np.linspace(-1, 1, 1001), series)).max()) * _OVERSHOOT
        if series[2:].any() or not parts:
            rest = ops.Polynomial((series,))
            parts.append(build.node(rest, [build.scale(x, room, 1.0)], size or 1.0))
            constant = constant - chebval(0.0, series) * (1 - used)
        else:
            parts += [build.scale(x, series[1] * room, size)] if series[1] else []
            constant = constant + series[0] * used
        return build.add(parts, _OVERSHOOT, np.where(np.abs(constant) > 1e-12, constant, 0.0))

    def _side_of_ties(self, corner: Corner, gap: float) -> int:
        """Moving the step decides values at the very threshold, but misjudges those just past it.
        So it moves only for whole numbers, if the next one lies beyond all that."""
        width = gap * self.plan.radius * self.plan.room
        are_whole = not (self.examples % 1).any() and 4 * width < 1
        return self.plan.side(corner) if are_whole else 0


def _watch_sign(build: GraphBuilder, step: int, height: float) -> None:
    """A step errs inside its range: very near the threshold, it is at neither height."""
    usual, limit = max(4e-5 * height**2, 2e-5), min(2e-3 * height, height**2 / 2)
    if limit > 4 * usual:
        build.watch(build.add([build.multiply(step, step, 1.0)], 1.0, -(height**2)), usual, limit)


def _composite(
    build: GraphBuilder, x: int, stages: Sequence[Array], weight: float, times_input: bool
) -> int:
    """One too deep for one bootstrap goes by stages, so that another can come between them."""
    last = stages[-1] if weight == 1 else stages[-1] * weight
    whole = ops.Polynomial((*stages[:-1], last), times_input)
    bound = abs(weight) * (1 if times_input else _OVERSHOOT)
    if operations.depth(whole) <= MAX_LEVELS:
        return build.node(whole, [x], bound)
    return write_stages(build, whole, x, bound, MAX_LEVELS)
