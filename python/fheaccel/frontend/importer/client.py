"""PyTorch's operations on whole numbers, which need no secret weight, as a client's steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fheaccel.frontend.client_steps import TRUTHS, ClientSteps
from fheaccel.frontend.importer.values import (
    Batch,
    Operand,
    Unsupported,
    View,
    common_batch,
    expanded,
    shape_of,
    tensor_of,
    without_repeats,
)
from fheaccel.graph import preparation as steps
from fheaccel.support.arrays import Array

# Stands for infinity, which no file holds.
_LARGEST = float(np.finfo(np.float32).max)


class ClientViews(ClientSteps):
    def __init__(self, arguments: Sequence[steps.Argument], examples: Sequence[Array]) -> None:
        super().__init__(arguments)
        self._examples = examples

    def is_zero(self, x: View) -> bool:
        """On the calibration data."""
        return not self.preparation([x.source]).run(self._examples)[0].any()

    def view(self, step: int, batch: Batch, shape: Sequence[int], whole: Sequence[int]) -> View:
        """Of a step whose result has `shape`, broadcast to the `whole` of one sample."""
        elements = np.broadcast_to(np.arange(size := math.prod(shape)).reshape(shape), whole)
        return View(step, size, batch.labels(elements, size), at_client=True)

    def compact(self, x: View) -> View:
        """As a view of a step that has each of its elements once."""
        (elements,) = _narrowed([x.elements])
        found = self.view(
            self.gathered(x.source, elements), x.batch, elements.shape, x.elements.shape
        )
        return replace(found, dtype=x.dtype)

    def constant(self, values: Array, tables: frozenset[str] = frozenset()) -> int:
        if np.iscomplexobj(values) or np.isnan(values).any():
            raise Unsupported("it has NaN or complex constants; use real ones")
        flat = np.clip(values.ravel().astype(np.float64), -_LARGEST, _LARGEST)
        return self.add(steps.Constant(flat if np.ptp(flat) else float(flat[0])), tables)

    def elementwise(
        self, function: str, *operands: Operand, tables: frozenset[str] = frozenset()
    ) -> View:
        """At least one operand is at the client. The constants come from `tables`."""
        shape = shape_of(*operands)
        views = {i: expanded(x, shape) for i, x in enumerate(operands) if isinstance(x, View)}
        batch = common_batch([x for x in views.values() if isinstance(x, View)])
        arrays = [
            x.elements
            if isinstance(x := views.get(i, operand), View)
            else batch.own(without_repeats(tensor_of(x).detach().numpy()), len(shape))
            for i, operand in enumerate(operands)
        ]
        whole = np.broadcast_shapes(*(x.shape for x in arrays))
        arrays = _narrowed(np.broadcast_arrays(*arrays))
        inputs = tuple(
            self.gathered(x.source, array) if isinstance(x, View) else self.constant(array, tables)
            for x, array in zip(operands, arrays, strict=True)
        )
        step = self.add(steps.Elementwise(inputs, function))
        result = self.view(step, batch, arrays[0].shape, whole)
        return replace(result, dtype=torch.bool) if function.startswith(TRUTHS) else result

    def reduce(self, function: str, x: View, axis: int) -> View:
        """The result keeps the axis."""
        x.batch.require_outside([axis], x.ndim)
        x = x.with_last(axis)
        (elements,) = _narrowed([x.elements], but_last=True)
        width = elements.shape[-1]
        step = self.add(steps.Reduce((self.gathered(x.source, elements),), function, width))
        width = width if function == "cumsum" else 1
        shapes = ((*shape[:-1], width) for shape in (elements.shape, x.elements.shape))
        return self.view(step, x.batch, *shapes).with_last_at(axis)

    def look_up(self, table: Array, indices: View, tables: frozenset[str]) -> View:
        name = " and ".join(sorted(tables)) or "a table"
        lookup = steps.Lookup((self.gathered(indices.source, indices.elements),), table, name)
        shape = *indices.elements.shape, table.shape[1]
        return self.view(self.add(lookup, tables), indices.batch, shape, shape)

    def refuse_if(self, fault: View, x: View, message: str) -> View:
        """`x`, by way of a step that raises if there is any fault."""
        checked = self.add(steps.Refuse((self.compact(fault).source,), message))
        zero = self.add(steps.Reduce((checked,), "max", self.facts[checked].size))
        return replace(x, source=self.add(steps.Elementwise((x.source, zero), "add")))


def _narrowed(arrays: Sequence[Array], but_last: bool = False) -> list[Array]:
    """Cut to length 1 along each axis over which none of them changes."""
    for axis in range(arrays[0].ndim - but_last):
        firsts = [x.take([0], axis) for x in arrays]
        if all((x == first).all() for x, first in zip(arrays, firsts, strict=True)):
            arrays = firsts
    return list(arrays)
