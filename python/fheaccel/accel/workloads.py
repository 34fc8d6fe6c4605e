"""What is projected: a single operation, a bootstrap or a program, under a chip's parameters."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from fheaccel import _native as native
from fheaccel._native import Term
from fheaccel.accel.chip import Chip
from fheaccel.accel.parameters import chip_params
from fheaccel.graph import operations, ops
from fheaccel.graph.steps import Placement
from fheaccel.params.chain import MAIN_BITS
from fheaccel.params.integer_levels import BFV, BGV, extracted_digits
from fheaccel.params.parameters import CKKS, MAX_DEPTH, Params
from fheaccel.passes import planning
from fheaccel.passes.needs import measure
from fheaccel.passes.placement import total_depth
from fheaccel.rlwe import keys
from fheaccel.runtime.profiles import blocks
from fheaccel.runtime.profiles.blocks import Block, Call
from fheaccel.schemes.evaluation.evaluator import Evaluator, Value
from fheaccel.schemes.evaluation.recorder import Recorder
from fheaccel.schemes.evaluation.traced import TracedEvaluator
from fheaccel.support.errors import ChipError, CompileError, InputError

# Without a chip's own parameters, those of the benchmarks.
_OWN_LEVELS, _OWN_LEVELS_LEFT, _OWN_LOG_N = 25, 14, 16
_MOST_LEVELS = 128
_PLAIN_MODULUS = 786433  # The least that batches in every ring of ours.
# An instruction's three operands and its result, and two to work ahead.
_LEAST_REGISTERS = 6
# Costs count NTTs. A program is scheduled in one piece up to a few bootstraps, or many more if
# the scratchpads hold a fair share of its keys, which they could then keep from step to step.
_WHOLE_COST, _MOST_COST, _WHOLE_STEPS, _FAIR_SHARE = 100_000, 2_000_000, 5000, 1 / 8


@runtime_checkable
class Compiled(Protocol):
    """A Program."""

    @property
    def params(self) -> Params: ...
    @property
    def ranks(self) -> int: ...
    @property
    def graph(self) -> ops.Graph: ...
    @property
    def placement(self) -> Placement: ...


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    params: Params
    calls: list[Call]
    bootstraps: int = 0
    # A single operation is repeated on operands that stay on the chip, for its throughput.
    repeats: int = 1
    description: str = ""  # Of the parameters, where its calls have their own.


def _ntt(ev: TracedEvaluator, x: Value, _: Value) -> object:
    return [native.ntt(half) for half in x.data]


def _automorphism(ev: TracedEvaluator, x: Value, _: Value) -> object:
    sums = [[Term(half, 1, ev.galois(1))] for half in x.data]
    return native.sum_products(ev.ring, x.data[0].basis, sums)


def _multiply(ev: TracedEvaluator, x: Value, y: Value) -> object:
    return operations.run(ev, ops.Multiply(), [x, y], ev.params.depth - 1)


def _rotate(ev: TracedEvaluator, x: Value, _: Value) -> object:
    return ev.rotate(x, 1)


def _keyswitch(ev: TracedEvaluator, x: Value, _: Value) -> object:
    basis = ev.basis_of(x)
    return ev.switch_key(keys.RELINEARISE, basis, [Term(x.data[1])], [[], []], basis)


_OPERATIONS: dict[str, Callable[[TracedEvaluator, Value, Value], object]] = {
    each.__name__[1:]: each for each in (_ntt, _automorphism, _multiply, _rotate, _keyswitch)
}
# The scalar one is CKKS's, of a single slot.
_BOOTSTRAPS = ("bootstrap", "scalar-bootstrap", "bgv-bootstrap")
NAMES = (*_OPERATIONS, "bgv-multiply", "bgv-rotate", "bfv-multiply", "bfv-rotate", *_BOOTSTRAPS)


def named(name: str, chip: Chip, levels: int | None, log_n: int | None) -> Workload:
    """`levels` is an operation's count of them, or what a bootstrap leaves."""
    levels, log_n = check_size(chip, levels, log_n)
    table, everyone = chip.parameters, tuple(range(chip.count))
    prefix, _, operation = name.rpartition("-")
    scheme = prefix if prefix in (BGV, BFV) else CKKS
    if name in _BOOTSTRAPS:
        left = table.levels_left if table else _OWN_LEVELS_LEFT
        if table and scheme == BGV:  # It starts as high as CKKS's, and takes fewer levels.
            left += table.bootstrap_levels - extracted_digits(log_n or table.log_n)
        left = levels or left
        params = _params(chip, left, log_n, bootstrap=True, scheme=scheme)

        def refresh(ev: Evaluator, inputs: list[Value]) -> list[Value]:
            return [operations.run(ev, ops.Bootstrap(1.0, True), inputs, left)]

        x, recorder = (
            Value(None, params.levels[0], 1 if prefix else params.slots),
            Recorder(params),
        )
        refresh(recorder, [x])
        if chip.is_static and recorder.ledger.cost > _MOST_COST:
            raise ChipError(f"a bootstrap under {params} is too long to schedule; use fewer levels")
        block = Block(name, params, chip.policy, refresh, [x])
        return Workload(name, params, [Call(block, everyone, name)], bootstraps=1)

    depth = (levels or (table.levels if table else _OWN_LEVELS)) - 1
    if operation == "multiply" and depth == 0:
        raise ChipError("a multiplication rescales, so it needs at least 2 levels")
    params = _params(chip, depth, log_n, lowest_levels=1, scheme=scheme)
    inputs = [Value(None, params.levels[-1], params.slots) for _ in range(2)]
    limbs = len(params.chain.basis(params.levels[-1].bits))
    # Enough for filling and draining the pipelines to be a small part of it.
    repeats = (
        min(max((1 << 14) // limbs**2, 16 if limbs <= 64 else 2), 512) if chip.is_static else 1
    )
    repeats *= 8 if name in ("ntt", "automorphism") and chip.is_static else 1

    def repeat(ev: TracedEvaluator, given: list[Value]) -> list[Value]:
        for _ in range(repeats):
            ev.begin_step(name)
            _OPERATIONS[operation](ev, *given)
        return []

    block = Block(name, params, chip.policy, repeat, inputs)
    return Workload(name, params, [Call(block, everyone, name)], repeats=repeats)


def recompiled(
    program: Compiled, name: str, chip: Chip, levels: int | None, log_n: int | None
) -> Workload:
    """`levels` is what a bootstrap leaves, or without one the most that the program may take."""
    levels, log_n = check_size(chip, levels, log_n)
    params, placement = program.params, program.placement
    if chip.parameters or levels or log_n not in (None, params.log_n):
        params = _program_params(program, name, chip, levels, log_n)
    else:
        require_fit(chip, params.log_n, own_words=True)
    if params is not program.params or placement.samples > 1 or chip.count != program.ranks:
        try:
            # A chip with its own parameters runs the program as its paper would.
            is_guarded = params is program.params and placement.guard is not None
            _, placement = planning.plan(program.graph, params, 1, chip.policy, is_guarded)
        except CompileError as error:
            cause = str(error).rpartition("; ")[0]
            raise ChipError(
                f"{chip.name} cannot run {name}: {cause.replace(' for ', ' for the layer ', 1)}; "
                "ask for more with --levels, or levels="
            ) from error
    return placed(name, params, placement, chip)


def raised(program: Compiled, name: str, chip: Chip, levels: int, log_n: int | None) -> Workload:
    """A program without bootstraps as the start of a longer one: its inputs have `levels` levels,
    and its results all that it does not take."""
    log_n = _program_params(program, name, chip, levels, log_n).log_n
    params = _params(chip, levels - 1, log_n, lowest_levels=1, own=program.params)
    _, placement = planning.plan(program.graph, params, 1, chip.policy, is_guarded=False)
    spare = params.depth - total_depth(program.graph)
    steps = tuple(replace(step, level=step.level + spare) for step in placement.steps)
    return placed(name, params, replace(placement, steps=steps), chip)


def placed(name: str, params: Params, placement: Placement, chip: Chip) -> Workload:
    count = sum(isinstance(step.node.operation, ops.Bootstrap) for step in placement.steps)
    if _goes_whole(params, placement, chip):
        block = blocks.whole_program(params, placement, chip.policy)
        return Workload(name, params, [Call(block, tuple(range(chip.count)), name)], count)
    return Workload(name, params, blocks.step_by_step(params, placement, chip.policy), count)


def _goes_whole(params: Params, placement: Placement, chip: Chip) -> bool:
    if len(placement.steps) > _WHOLE_STEPS:
        return False
    ledger = measure(params, placement).ledger
    key_limbs = keys.stored_bytes(ledger.all_keys.values(), 0) // 4
    keeps_keys = chip.registers(params.log_n) * chip.count >= _FAIR_SHARE * key_limbs
    return ledger.cost <= (_MOST_COST if chip.is_static and keeps_keys else _WHOLE_COST)


def _program_params(
    program: Compiled, name: str, chip: Chip, levels: int | None, log_n: int | None
) -> Params:
    table, own, nodes = chip.parameters, program.params, program.graph.nodes
    least_log_n = max(node.slots for node in nodes).bit_length()
    if least_log_n > (log_n or chip.core.largest_log_n):
        limit = (
            f"log_n is {log_n}"
            if log_n
            else f"{chip.name} takes at most 2^{chip.core.largest_log_n}"
        )
        raise ChipError(
            f"{name} needs a ring of 2^{least_log_n}, and {limit}; the ring is too small"
        )
    log_n = log_n or max(table.log_n if table else own.log_n, least_log_n)
    depth = total_depth(program.graph)
    available = levels or (table.levels - table.lowest_levels if table else own.depth)
    if own.plain_modulus and not own.bootstrap:
        available = levels or depth
        return _params(chip, min(depth, available), log_n, own=own)
    if depth <= available and not any(isinstance(n.operation, ops.Bootstrap) for n in nodes):
        return _params(chip, depth, log_n, own=own)
    left = levels or (table.levels_left if table else own.depth)
    return _params(chip, left, log_n, bootstrap=True, own=own)


def _params(
    chip: Chip,
    depth: int,
    log_n: int | None,
    *,
    bootstrap: bool = False,
    lowest_levels: int | None = None,
    own: Params | None = None,
    scheme: str = CKKS,
) -> Params:
    if own:
        scheme, modulus = own.scheme, own.plain_modulus
        bootstrap |= modulus == 2  # Bits have no other parameters.
    else:
        modulus = 0 if scheme == CKKS else 2 if bootstrap else _PLAIN_MODULUS
    table, max_value = chip.parameters, own.max_value if own else 1.0
    log_n = log_n or (table.log_n if table else min(_OWN_LOG_N, chip.core.largest_log_n))
    require_fit(chip, log_n, own_words=table is None)
    # A projection holds no secret, so it may ask what an insecure size would cost.
    if table is None and scheme == BGV:
        return Params.bgv(depth, modulus, log_n=log_n, bootstrap=bootstrap, insecure=True)
    if table is None and scheme == BFV:
        return Params.bfv(depth, modulus, log_n=log_n, insecure=True)
    if table is None:
        return Params.ckks(
            depth,
            scale_bits=own.scale_bits if own else 40,
            max_value=max_value,
            log_n=log_n,
            bootstrap=bootstrap,
            insecure=True,
        )
    lowest_levels = lowest_levels or table.lowest_levels
    options = chip.core.word, log_n, depth
    return chip_params(
        table,
        *options,
        lowest_levels=lowest_levels,
        bootstrap=bootstrap,
        max_value=max_value,
        scheme=scheme,
        plain_modulus=modulus,
        raises_first=chip.algorithms.bootstrap == "raise-first",
    )


def require_fit(chip: Chip, log_n: int, own_words: bool = False) -> None:
    if log_n > chip.core.largest_log_n:
        raise ChipError(
            f"a ring of 2^{log_n} is too large for {chip.name}, which takes at most "
            f"2^{chip.core.largest_log_n}; use a smaller one, or raise core.largest_log_n"
        )
    if chip.is_static and (registers := chip.registers(log_n)) < _LEAST_REGISTERS:
        raise ChipError(
            f"the scratchpad of {chip.name} is too small: it holds {registers} limbs of a ring of "
            f"2^{log_n}, and a schedule needs {_LEAST_REGISTERS}; enlarge core.scratchpad, or use "
            "a smaller ring"
        )
    if own_words and chip.algorithms.bootstrap == "raise-first":
        raise ChipError(
            f"a bootstrap that raises first needs levels of its own; give {chip.name} a "
            "[parameters] table"
        )
    if own_words and chip.core.word < MAIN_BITS:
        raise ChipError(
            f"the words of {chip.name} have {chip.core.word} bits, and our own primes {MAIN_BITS}; "
            "give it a [parameters] table"
        )


def check_size(chip: Chip, levels: int | None, log_n: int | None) -> tuple[int | None, int | None]:
    for name, value, allowed in (
        ("levels", levels, range(1, (_MOST_LEVELS if chip.parameters else MAX_DEPTH) + 1)),
        ("log_n", log_n, range(10, 21)),
    ):
        if value is not None and not (isinstance(value, numbers.Integral) and value in allowed):
            raise InputError(
                f"{name} is {value!r}; use a whole number from {allowed[0]} to {allowed[-1]}"
            )
    if log_n:
        require_fit(chip, int(log_n))
    return levels and int(levels), log_n and int(log_n)
