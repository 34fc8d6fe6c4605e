"""Whether stored keys and ciphertexts fit their parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fheaccel._native import Poly
from fheaccel.api.batch import Cursor, EncryptedBatch
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.gsw import GswCiphertext
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.records.rules import Malformed, are_indices, are_slots, require
from fheaccel.api.secret import PublicKey
from fheaccel.api.spec import Spec
from fheaccel.api.witness import Witness
from fheaccel.params.chain import MAIN_BITS, Basis
from fheaccel.params.parameters import Params
from fheaccel.passes.deviations import Noise
from fheaccel.rlwe import consent, keys
from fheaccel.runtime.snapshot import Snapshot
from fheaccel.schemes import gsw
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support import limits
from fheaccel.support.arrays import MOST_AXES
from fheaccel.support.errors import ParameterError

_KEY_NAME = re.compile(
    r"(relinearise|to-ephemeral|(galois|from-ephemeral)-\d{0,5}[13579])(@[1-9]\d{0,3})?", re.ASCII
)
_DIGEST = re.compile("[0-9a-f]{32}")


def check_key_record(record: Any, params: Params) -> None:
    chain = params.chain
    keyed = len(chain.small + chain.main + chain.special)
    match record:
        case keys.KeyShape(basis, digits):
            # Security is reckoned for these primes, and so nothing may be published under others.
            require(_is_set(basis, keyed), "a polynomial names primes that it cannot have")
            require(_is_set(digits, MAIN_BITS * keyed), "a key names digits that it cannot have")
        case Value(data, level, slots, noise):
            require(chain.has_level(level.bits), "a ciphertext's level does not exist")
            require(_is_pair(data, chain.basis(level.bits)), "a ciphertext lacks its polynomials")
            most = params.slots << (params.plain_modulus > 2)
            require(are_slots(slots, most), "a ciphertext has impossible slots")
            require(0 <= noise <= level.bits + MAIN_BITS, "a ciphertext has impossible noise")
        case Ciphertext():
            require(record.value.level in params.levels, "its level does not exist")
            require(1 <= record.length <= record.slots, "it is longer than its slots")
            require(0 <= record.limit <= params.max_value, "its limit is impossible")
            fits = all(each.value.slots == record.slots for each in record.witnesses)
            require(fits, "a witness has other slots")
            _check_parts(record)
        case Noise(deviation, largest_step):
            require(min(deviation, largest_step) >= 0, "its noise is impossible")
        case Witness(value, bootstraps, _, _, bound, deviation, ceiling):
            are_named = bootstraps and all(map(_DIGEST.fullmatch, bootstraps))
            fits = not params.plain_modulus and value.level == params.levels[0]
            is_bounded = params.bootstrap and bound >= min(params.max_value, 2.0**-4)
            fits &= min(bound, deviation, ceiling) >= 0 and (is_bounded or ceiling > 0)
            require(are_named and fits, "a witness is impossible")
        case PublicKey():
            basis = chain.basis(params.levels[-1].bits)
            basis += chain.special_basis(min(len(chain.special), 1))
            require(_is_pair(record.pair, basis), "it lacks its polynomials")
        case GswCiphertext():
            shapes = [row.shape for row in record.rows]
            require(shapes == [gsw.shape(params)] * 2, "it lacks its rows")
        case EvaluationKeys():
            _check_plan(
                {name: key.shape for name, key in record.keys.items()}, record.ranks, params
            )
        case Spec():
            _check_plan(record.keys, record.ranks, params)
        case Snapshot():
            results = (x for run in record.results for port in run for x in port)
            require(all(x.level == params.levels[0] for x in results), "a result is not finished")
        case Cursor(conversation, step):
            require(_DIGEST.fullmatch(conversation) and step >= 0, "its step is impossible")
        case EncryptedBatch():
            require(record.samples and (record.count is None or record.count > 0), "it is empty")


def _check_parts(x: Ciphertext) -> None:
    require(
        all((y.level, y.slots) == (x.value.level, x.slots) for y in x.others), "its parts differ"
    )
    if x.arrangement is None:
        return require(not x.others, "its parts have no arrangement")
    shape, positions, count = x.arrangement.shape, x.arrangement.positions, 1 + len(x.others)
    limits.PORT_CIPHERTEXTS.check(count)
    require(
        len(shape) <= MOST_AXES
        and min(shape, default=1) > 0
        and (positions.shape, positions.dtype.name) == ((math.prod(shape),), "int32")
        and 0 <= positions.min() <= positions.max() < count * x.slots
        and len(np.unique(positions)) == len(positions)
        and len(np.unique(positions // x.slots)) == count,
        "its elements do not fit its slots",
    )


def _is_set(indices: Iterable[int], count: int) -> bool:
    listed = [*indices]
    return are_indices(listed, count) and 0 < len({*listed}) == len(listed)


def _is_pair(data: Any, basis: Basis) -> bool:
    return (
        isinstance(data, tuple)
        and len(data) == 2
        and all(isinstance(half, Poly) and tuple(half.basis) == basis for half in data)
    )


def _check_plan(plan: Mapping[str, keys.KeyShape], ranks: int, params: Params) -> None:
    limits.RANKS.check(ranks)
    require(ranks > 0, "it is for no rank")
    for name in plan:
        require(_KEY_NAME.fullmatch(name), "a key has an unknown name")
        purpose, made_for = keys.parse(name)
        is_in_ring = keys.galois_of(purpose) < 2 << params.log_n
        require(is_in_ring and made_for in (1, ranks), f"there can be no key {name}")
    try:
        consent.require_safe_keys(plan, params, "it")
    except ParameterError as error:
        raise Malformed(str(error).partition("; ")[0]) from None
