"""Compiling a model or a function."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fheaccel.api import tracing
from fheaccel.api.spec import Spec
from fheaccel.api.values import as_integer, require_type
from fheaccel.compiler import planning, simulation
from fheaccel.compiler.graph import Bootstrap, Graph
from fheaccel.compiler.placement import Placement, total_depth
from fheaccel.core import keys
from fheaccel.core.devices import format_bytes
from fheaccel.core.errors import CompileError, InputError
from fheaccel.core.params import Params
from fheaccel.core.security import MAX_LOG_PQ

# Python, PyTorch and the tables of twiddles.
_PROCESS_BYTES = 600 << 20


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A compiled model, with its weights. Made by `compile`."""

    params: Params
    _program_id: str
    _graph: Graph  # Without levels, so that it can be placed again under other parameters.
    _placement: Placement
    _batch: int

    @cached_property
    def spec(self) -> Spec:
        """What a client needs."""
        steps = self._placement.steps
        levels = tuple(tuple(steps[i].level for i in port) for port in self._placement.inputs)
        inputs, outputs = tuple(self._graph.inputs), tuple(self._graph.outputs)
        return Spec(
            self.params,
            self._program_id,
            inputs,
            levels,
            outputs,
            self._needs.keys,
            self.peak_bytes,
        )

    @property
    def bootstraps(self) -> int:
        """For each sample."""
        return sum(isinstance(step.node.operation, Bootstrap) for step in self._placement.steps)

    @property
    def key_bytes(self) -> int:
        """As the keys are stored and sent. A server expands them to twice this."""
        return keys.stored_bytes(self._needs.keys.values(), self.params.log_n)

    @property
    def peak_bytes(self) -> int:
        """An estimate of a server's memory, keys included."""
        needs, placement, params = self._needs, self._placement, self.params
        ends = [placement.steps[i] for port in placement.inputs + placement.outputs for i in port]
        limbs = sum(2 * len(params._chain.basis(params._levels[s.level].bits)) for s in ends)
        batch = self._batch * limbs * 4 << params.log_n
        return (
            _PROCESS_BYTES
            + 2 * self.key_bytes
            + needs.bootstrap_bytes
            + needs.working_bytes
            + batch
        )

    def simulate(self, *inputs: Any) -> Any:
        """What decryption would give, approximation error and noise included, without any keys.

        Raises RangeError, with the layer's name, for an input that leaves the calibrated ranges.
        """
        packed, batched = self.spec._pack(inputs)
        return self.spec._unpack(simulation.simulate(self.params, self._placement, packed), batched)

    def __repr__(self) -> str:
        stored = f"{format_bytes(self.key_bytes)} stored, {format_bytes(2 * self.key_bytes)} in use"
        rows = {
            "parameters": repr(self.params),
            "levels": total_depth(self._graph),
            "bootstraps": self.bootstraps,
            "keys": f"{len(self._needs.keys)}; {stored}",
            "peak memory": f"about {format_bytes(self.peak_bytes)}",
        }
        return "\n".join(f"{name:<12} {value}" for name, value in rows.items())

    @cached_property
    def _needs(self) -> planning.Needs:
        return planning.measure(self.params, self._placement)


def compile(
    model: Callable[..., Any], calibration: Any, *, batch: int = 1, params: Params | None = None
) -> Program:
    """Compiles a `torch.nn.Module`, or a function of ciphertexts, to run encrypted.

    `calibration` is a batch of typical inputs, or a tuple of batches for several inputs; it fixes
    shapes and ranges. `batch` is the number of samples that the memory plan allows for. Without
    `params`, the fastest ones with 128-bit security are chosen.
    """
    if as_integer(batch, "batch") < 1:
        raise InputError(f"batch is {batch}; use a whole number from 1")
    if params is not None:
        require_type(params, Params, "params")
    max_slots = params.slots if params else 1 << (max(MAX_LOG_PQ) - 1)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from fheaccel.nn import lower  # Only here, since it needs PyTorch.

        graph = lower(model, calibration, max_slots)
    elif callable(model):
        graph = tracing.trace(model, calibration, max_slots)
    else:
        raise CompileError(f"cannot compile {type(model).__name__}; give a module or a function")
    params, placement = planning.plan(graph, params)
    return Program(params, secrets.token_hex(16), graph, placement, int(batch))
