"""Chooses the parameters for a graph, and the order and ranks of its steps."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from fheaccel.devices.dataflows import Policy
from fheaccel.graph.ops import Bootstrap, Graph, Keep, Node
from fheaccel.graph.steps import Placement
from fheaccel.params.parameters import SCALE_BITS, Params, ckks_params
from fheaccel.params.security import MAX_LOG_PQ
from fheaccel.passes import guards
from fheaccel.passes.distribution import Prices, distribute
from fheaccel.passes.needs import measure
from fheaccel.passes.ordering import order_by_keys
from fheaccel.passes.placement import place, total_depth
from fheaccel.passes.rotation_sums import fuse_rotation_sums
from fheaccel.passes.shaping import fold_products, shape_products
from fheaccel.passes.sharing import can_pair, pair_bootstraps, sharings
from fheaccel.rlwe import keys
from fheaccel.support.arrays import rounded_up
from fheaccel.support.errors import CompileError, ParameterError

# A ReLU and the layer after it.
_BOOTSTRAP_DEPTH = 14
# Room above the calibrated bounds, for values that nothing holds to them.
_HEADROOM = 16
# Lean keys are pared down for one layout, and samples that share a run have another.
_LEAN_SHARED_KEYS = 1.05
# Without bootstraps, a finer scale costs little. Only ReLUs hide the noise of the coarsest.
_LEVELLED_SCALE_BITS = 40
# Shares of the time. Half the digits' width doubles the keys, and the streams that a program marks
# are kept unless others are clearly better.
_WORTH_KEYS, _WORTH_MOVES = 0.85, 0.97


def plan(
    graph: Graph,
    params: Params | None,
    batch: int = 1,
    policy: Policy | None = None,
    is_guarded: bool = True,
) -> tuple[Params, Placement]:
    """The cheapest of the plans with and without bootstrapping, unless `params` are given.

    As many of a batch's samples share a run as need no more keys than one does, or hardly more.
    """
    policy = policy or Policy()
    if params is not None:
        _check_fit(graph, params)
    graph = graph if is_guarded else replace(graph, ranges=[])
    graph = fold_products(graph, policy.ranks) if params is None or params.is_own else graph
    options = [params] if params else _candidates(guards.with_watches(graph, None))
    placed = {each: place(guards.with_watches(graph, each), each) for each in options}
    if is_guarded and not options[0].plain_modulus:
        placed = {each: guards.with_witness(steps, each) for each, steps in placed.items()}
    plans = [(each, _steps(placement, each, policy)) for each, placement in placed.items()]
    if len(plans) > 1:
        plans.sort(key=lambda pair: _time(pair[0], pair[1], policy) * pair[0].slots)
    chosen, alone = plans[0]
    allowance = _LEAN_SHARED_KEYS if chosen.is_lean else 1
    # Samples on ranks of their own send nothing, so only those beyond the ranks share a run.
    for shared in sharings(placed[chosen], chosen, batch // policy.ranks):
        steps = _steps(shared, chosen, policy)
        if _key_bytes(chosen, steps) <= allowance * _key_bytes(chosen, alone):
            return chosen, steps
    return chosen if params else _with_best_digits(chosen, alone, policy), alone


def shared_params(first: Graph, second: Graph) -> Params:
    """For two graphs that hand each other state."""
    nodes = [node for graph in (first, second) for node in guards.with_watches(graph, None).nodes]
    largest, bits = (
        max(nodes, key=lambda node: node.bound),
        max(first.scale_bits, second.scale_bits),
    )
    return _bootstrapped(largest, _BOOTSTRAP_DEPTH, bits, is_lean=True)


def _time(params: Params, placement: Placement, policy: Policy) -> float:
    if policy.ranks > 1 and policy.machine:
        return Prices(params, policy).total(placement)
    return measure(params, placement).elapsed[-1]


def _with_best_digits(params: Params, placement: Placement, policy: Policy) -> Params:
    """Narrower digits are more work and larger keys, but fewer special limbs to send or repeat."""
    if policy.ranks == 1 or not policy.machine or params.plain_modulus:
        return params
    narrower = params.with_digit_limbs(-(-params.chain.digit_limbs // 2))
    is_faster = _time(narrower, placement, policy) < _WORTH_KEYS * _time(params, placement, policy)
    return narrower if is_faster else params


def _key_bytes(params: Params, placement: Placement) -> int:
    return keys.stored_bytes(measure(params, placement).ledger.all_keys.values(), params.log_n)


def _steps(placement: Placement, params: Params, policy: Policy) -> Placement:
    is_spread = policy.ranks > 1
    if params.is_own and (policy.machine or not is_spread):
        placement = shape_products(placement, params, policy if is_spread else Policy())
    ordered = order_by_keys(fuse_rotation_sums(placement, params), params)
    marked = pair_bootstraps(ordered, across_streams=not is_spread) if can_pair(params) else ordered
    if not (is_spread and policy.machine and policy.streams) or params.plain_modulus:
        return marked
    prices, options = Prices(params, policy), [ordered]
    options += [pair_bootstraps(ordered, across_streams=True)] if can_pair(params) else []
    best = min((distribute(each, prices) for each in options), key=prices.total)
    # If the ranks cannot beat one device, they are there for their memory, which limbs divide.
    rivals = prices.total(marked), measure(params, marked).elapsed[-1]
    return best if prices.total(best) < _WORTH_MOVES * min(rivals) else marked


def _max_value(largest: Node) -> float:
    return rounded_up(_HEADROOM * max(1.0, largest.bound))


def _candidates(graph: Graph) -> list[Params]:
    depth, largest = total_depth(graph), max(graph.nodes, key=lambda node: node.bound)
    slots = max(node.slots for node in graph.nodes)
    explicit = any(isinstance(node.operation, Bootstrap | Keep) for node in graph.nodes)
    candidates = []
    if not explicit:
        with suppress(ParameterError):
            is_lean = graph.is_model and graph.scale_bits == min(SCALE_BITS)
            bits = graph.scale_bits if is_lean else max(graph.scale_bits, _LEVELLED_SCALE_BITS)
            make = partial(ckks_params, depth, bits, _max_value(largest), is_lean=is_lean)
            params = make()
            if params.slots < slots:
                params = make(log_n=slots.bit_length())
            candidates.append(params)
    if explicit or depth > _BOOTSTRAP_DEPTH or not candidates:
        depth = min(depth, _BOOTSTRAP_DEPTH)
        try:
            candidates.append(_bootstrapped(largest, depth, graph.scale_bits, graph.is_model))
        except CompileError:
            if not candidates:
                raise
    return candidates


def _bootstrapped(largest: Node, depth: int, scale_bits: int, is_lean: bool) -> Params:
    try:
        return ckks_params(
            depth,
            scale_bits=scale_bits,
            max_value=_max_value(largest),
            log_n=max(MAX_LOG_PQ),
            bootstrap=True,
            is_lean=is_lean,
        )
    except ParameterError as error:
        raise CompileError(
            f"{largest.name} reaches {largest.bound:.3g}, too large for any parameters; "
            "scale the data down"
        ) from error


def _check_fit(graph: Graph, params: Params) -> None:
    for node in graph.nodes:
        if node.slots > params.slots:
            raise CompileError(
                f"{node.name} needs {node.slots} slots and the parameters have {params.slots}; "
                "raise log_n"
            )
        if node.bound > params.max_value:
            raise CompileError(
                f"{node.name} reaches {node.bound:.3g}, above the parameters' max_value of "
                f"{params.max_value:g}; raise max_value"
            )
        if isinstance(node.operation, Bootstrap) and not params.bootstrap:
            raise CompileError("the function bootstraps; make the parameters with bootstrap=True")
