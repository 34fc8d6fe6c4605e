"""What a client needs to know of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fheaccel.api.legend import Columns, Legend
from fheaccel.api.verdict import Verdict, culprits
from fheaccel.graph.ops import Port, finished
from fheaccel.graph.preparation import Preparation
from fheaccel.graph.steps import Guard
from fheaccel.params.parameters import Params
from fheaccel.passes import sharing
from fheaccel.rlwe.keys import KeyPlan
from fheaccel.support.arrays import Array, as_numbers, as_residues, cell
from fheaccel.support.errors import InputError, RangeError
from fheaccel.support.interface import interface

# How far beyond its calibrated bound a result is still taken for right. Where there are
# approximations, errors grow with the values.
_OUTPUT_SLACK, _APPROXIMATE_SLACK = 4, 1.5


@interface("params tables")
@dataclass(frozen=True, eq=False, repr=False)
class Spec:
    """What a client needs to know of a program: its parameters, layouts and list of keys. It has no
    weights but its `tables`.

    Attributes:
        params: The program's encryption parameters.
    """

    params: Params
    program_id: str
    inputs: tuple[Port, ...]
    input_levels: tuple[tuple[int, ...], ...]
    input_strides: tuple[tuple[int, ...], ...]
    outputs: tuple[Port, ...]
    keys: KeyPlan
    preparation: Preparation | None
    ranks: int
    peak_bytes: int
    width: int
    copies: int
    legend: Legend
    deviations: tuple[float, ...]  # Of the noise in each output's slots.
    guard: Guard | None
    step: Spec | None = None  # A language model's, for each further token.

    def __repr__(self) -> str:
        sides = self.argument_shapes, [port.result_shape for port in self.outputs]
        shapes = " -> ".join(" ".join(map(str, side)) for side in sides)
        tables = f"; reveals {', '.join(self.tables)}" if self.tables else ""
        return f"Spec({shapes}; {self.params}{tables})"

    @property
    def tables(self) -> tuple[str, ...]:
        """The names of the model's embedding tables that the client is given, to look up in."""
        own = self.preparation.tables if self.preparation else ()
        return tuple(dict.fromkeys(own + (self.step.tables if self.step else ())))

    @property
    def argument_shapes(self) -> list[tuple[int, ...]]:
        return [x.shape for x in (self.preparation.arguments if self.preparation else self.inputs)]

    @property
    def run_bytes(self) -> int:
        """Of the encrypted inputs of one run, in memory."""
        params = self.params
        levels = (params.levels[index] for port in self.input_levels for index in port)
        return sum(2 * len(params.chain.basis(level.bits)) for level in levels) * 4 << params.log_n

    def of(self, program_id: str) -> Spec:
        """Its step if that is the one named, and otherwise itself."""
        return self.step if self.step and self.step.program_id == program_id else self

    def pack(
        self, inputs: Sequence[Any], check_count: Callable[[int], None] = lambda _: None
    ) -> tuple[list[Array], int | None]:
        """Each port's slots for each run, and the count of samples if they are a batch."""
        wanted = len(self.argument_shapes)
        if len(inputs) == 1 and wanted > 1 and isinstance(inputs[0], tuple | list):
            inputs = inputs[0] if not self.preparation or isinstance(inputs[0], tuple) else inputs
        if isinstance(self.legend.inputs, Columns) and len(inputs) == wanted:
            inputs = self.legend.inputs.arranged(inputs)
        if self.preparation:
            batches, is_batch = self.preparation.read(inputs)
            check_count(len(batches[0]))
            ports = zip(self.preparation.run(batches), self.inputs, strict=True)
            inputs = [x.reshape(*[-1] * is_batch, *port.shape) for x, port in ports]
        if len(inputs) != len(self.inputs):
            raise InputError(f"the program takes {len(self.inputs)} inputs, not {len(inputs)}")
        modulus = self.params.plain_modulus
        arrays = [
            as_residues(x, modulus, "the input", False) if modulus else as_numbers(x, "the input")
            for x in inputs
        ]
        batched = arrays[0].shape != self.inputs[0].shape
        batches = arrays if batched else [array[None] for array in arrays]
        for index, (array, batch, port) in enumerate(
            zip(arrays, batches, self.inputs, strict=True)
        ):
            if (
                batch.shape[1:] != port.shape
                or batch.shape[:1] != batches[0].shape[:1]
                or not batch.ndim
            ):
                raise InputError(
                    f"the input has shape {array.shape}; the program was compiled for "
                    f"(batch, {', '.join(map(str, port.shape))}), with the same batch throughout"
                )
            if np.iscomplexobj(batch) and not port.is_complex:
                raise InputError("the input is complex; compile the program on complex examples")
            if not modulus:
                _require_within(port, batch, index if self.inputs[1:] else None)
        check_count(len(batches[0]))
        packed = (port.pack(batch) for port, batch in zip(self.inputs, batches, strict=True))
        shared = [sharing.interleave(each, self.width, self.copies) for each in packed]
        return shared, len(batches[0]) if batched else None

    def judge(self, slots: Sequence[Array], count: int | None) -> Verdict:
        """From the slots of each output, and last of the witness."""
        samples = [
            sharing.separate(each, self.width, self.copies)[:, : count or 1] for each in slots
        ]
        values, is_blown = [], np.zeros(count or 1, bool)
        for port, packed in zip(self.outputs, samples, strict=False):
            if self.params.plain_modulus:
                values.append(port.unpack(packed).astype(np.int64))
                continue
            largest = _OUTPUT_SLACK * max(port.bound / abs(port.unit), 1)
            if self.guard and self.guard.approximates and not port.finish:
                largest = _APPROXIMATE_SLACK * port.bound / abs(port.unit)
            is_blown |= ~(np.abs(packed) <= largest).all(axis=(0, 2))
            with np.errstate(all="ignore"):
                values.append(port.unpack(packed if port.is_complex else packed.real))
        alarms, names = is_blown[:, None], [""]
        if self.guard:
            alarms, names = (
                np.c_[self.guard.alarms(samples[-1][0]), alarms],
                [*self.guard.groups, ""],
            )
        place = names[int(alarms.any(axis=0).argmax())] if alarms.any() else ""
        unsound = np.asarray(alarms.any(axis=1))
        return Verdict(values, unsound, culprits(alarms, self.width, self.copies), place)

    def results(
        self, verdict: Verdict, count: int | None, last: Callable[[Array], Array] = np.asarray
    ) -> Any:
        """An array, or a tuple of them for several outputs. Raises RangeError if unsound."""
        arrays = []
        for port, batch in zip(self.outputs, verdict.values, strict=True):
            with np.errstate(all="ignore"):
                batch = last(finished(batch, port.finish, port.finish_axis))
            if verdict.unsound.any():
                batch = np.where(verdict.unsound.reshape(-1, *[1] * len(port.shape)), np.nan, batch)
            arrays.append(batch[0] if count is None else np.moveaxis(batch, 0, port.batch_axis))
        results = tuple(arrays) if arrays[1:] else arrays[0]
        if verdict.unsound.any():
            raise verdict.error(results)
        return results


def _require_within(port: Port, batch: Array, argument: int | None) -> None:
    sizes = np.abs(port.scaled(batch))
    if outside := np.flatnonzero(sizes.max(axis=1) > port.bound).tolist():
        index = outside[0], *np.unravel_index(element := sizes[outside[0]].argmax(), port.shape)
        span = f"{port.bound:.6g}"
        if port.scaling:
            centre, reach = (
                port.scaling.centres[element],
                port.scaling.spreads[element] * port.bound,
            )
            span = f"{centre - reach:.6g} to {centre + reach:.6g}"
        message = (
            f"the input reaches {batch[index]:.6g} at {cell(index, argument, 'sample')}, too large "
            f"for the calibrated range of {span}; preprocess it like the calibration data, or "
            "calibrate on inputs like it"
        )
        raise RangeError(message, outside)
