"""Compiling a model or a function."""

from __future__ import annotations

import numbers
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from fheaccel import _native as native
from fheaccel.api import checking, functions
from fheaccel.api.legend import Columns, Legend
from fheaccel.api.program import Program
from fheaccel.api.values import as_integer, as_ranks, require_type
from fheaccel.devices import machines
from fheaccel.devices.dataflows import Policy
from fheaccel.devices.machines import Machine
from fheaccel.graph.ops import Graph
from fheaccel.graph.source import Source, Tuning
from fheaccel.params.parameters import Params
from fheaccel.params.security import MAX_LOG_PQ
from fheaccel.passes import planning, transit
from fheaccel.support.digest import digest
from fheaccel.support.errors import CompileError, InputError
from fheaccel.support.shortage import survives_shortage

MOST_SLOTS = 1 << (max(MAX_LOG_PQ) - 1)


@survives_shortage
def compile(
    model: Any,
    calibration: Any,
    *,
    batch: int = 1,
    ranks: int = 1,
    params: Params | None = None,
    max_error: float | None = None,
    machine: Machine | None = None,
) -> Program:
    """Compiles a model or a function into a program that runs on encrypted inputs.

    Args:
        model: A `torch.nn.Module`, its `torch.export`, or a function that uses NumPy's operators
            and functions. A causal language model also gets a step, for `Client.generate`.
        calibration: A batch of typical inputs, which fixes shapes and ranges: an array, a tensor, a
            DataFrame or a DataLoader, or a tuple or a dict of them, such as a tokenizer's. Of a
            DataLoader, the first 4,096 samples or 1 GiB are taken, without their targets.
        batch: The samples to plan for. They run side by side on several ranks, and beyond that
            share ciphertexts, as far as that takes at most 5% more keys.
        ranks: The processes that will evaluate it together.
        params: By default the fastest with 128-bit security. With those of BGV or BFV, a function
            computes on exact integers.
        max_error: The largest error that a result may have, in its own units. By default 0.5% of
            each output's usual range. Slack is spent on speed, unless this is 0.
        machine: The ranks' costs, from `accel.machine`. By default those of H100s on a switch, or
            without a GPU of CPU cores.

    Returns:
        The program, with its weights.

    Raises:
        FheError: If a part of the model cannot run encrypted, the calibration data is unusable, or
            no precision meets the bound.
    """
    if as_integer(batch, "batch") < 1:
        raise InputError(f"batch is {batch}; use a whole number from 1")
    ranks = as_ranks(ranks)
    if max_error is not None and not (isinstance(max_error, numbers.Real) and max_error >= 0):
        raise InputError(f"max_error is {max_error!r}; use a number above 0, or None")
    if params is not None:
        require_type(params, Params, "params")
    if machine is not None:
        require_type(machine, Machine, "machine (fheaccel.accel.machine)")
    columns = Columns.of(calibration)
    source = _source(model, calibration, params, int(batch))
    build = partial(from_graph, params=params, batch=int(batch), ranks=ranks, machine=machine)
    if params and params.plain_modulus:
        program = replace(build(source.graph(Tuning())), max_error=0.0)
    else:
        program = checking.checked(source, build, max_error and float(max_error), bool(params))
    if columns and len(columns.names) == len(program.spec.argument_shapes):
        return replace(program, legend=Legend(columns))
    return program


def _source(model: Any, calibration: Any, params: Params | None, batch: int) -> Source:
    max_slots = params.slots if params else MOST_SLOTS
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        if params and params.plain_modulus:
            raise CompileError(
                f"a module computes with fractions, which {params.scheme.upper()} cannot; use "
                "Params.ckks, or leave params out"
            )
        from fheaccel.frontend.modules import calibrated  # Only here, since it needs PyTorch.

        # A conversation has one text, and no end to its depth.
        may_generate = batch == 1 and (params is None or params.bootstrap)
        return calibrated(model, calibration, max_slots, may_generate)
    if not callable(model):
        raise CompileError(f"cannot compile {type(model).__name__}; give a module or a function")
    return functions.source(model, calibration, max_slots, params)


def from_graph(
    graph: Graph,
    params: Params | None = None,
    batch: int = 1,
    ranks: int = 1,
    is_guarded: bool = True,
    machine: Machine | None = None,
) -> Program:
    """With no check of its error."""
    policy = Policy(ranks)
    if ranks > 1:
        device = "cuda" if any(not gpu.problem for gpu in native.cuda_status().devices) else "cpu"
        policy = Policy(ranks, machine=machine or machines.usual(device))
    step = None
    if graph.step:
        params = params or planning.shared_params(graph, graph.step)
        step = from_graph(graph.step, params, batch, ranks, is_guarded, machine)
    params, placement = planning.plan(graph, params, batch, policy, is_guarded)
    placement = transit.thin_inputs(placement, params)
    # By its contents, so that ranks which each compile the model have the same program.
    program_id = digest([params, graph.inputs, graph.outputs, graph.preparation, placement])
    program_id = digest([program_id, step.program_id]) if step else program_id
    runs = -(-batch // placement.samples)
    program = Program(params, program_id, graph, placement, runs, ranks)
    program = replace(program, is_guarded=is_guarded, machine=policy.machine, step=step)
    if params.plain_modulus:
        program.needs()  # This follows the noise, and so raises if the budget would not last.
    return program
