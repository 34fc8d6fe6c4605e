"""A Python function with its examples, as a source of graphs.

One that uses NumPy's functions or array operations becomes the tensor IR, as a module does. One
that only adds and multiplies vectors, or speaks of slots, is compiled operation for operation.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fheaccel.api import tracing
from fheaccel.frontend.arrays import importer
from fheaccel.frontend.calibrated import Calibrated
from fheaccel.graph.source import Source
from fheaccel.params.parameters import Params
from fheaccel.support.arrays import Array, as_numbers
from fheaccel.support.errors import CompileError, FheError, InputError


def source(
    function: Callable[..., Any], examples: Any, max_slots: int, params: Params | None
) -> Source:
    batches, call = _batches(function, examples), partial(_results, function)
    if not (params and params.plain_modulus) and (traced := importer.trace(call, batches)):
        return Calibrated(traced, max_slots)
    return tracing.trace(call, batches, max_slots, params)


def _batches(function: Callable[..., Any], examples: Any) -> list[Array]:
    if isinstance(examples, tuple) and not all(map(np.isscalar, examples)):
        several = True
    else:
        several = isinstance(examples, tuple | list) and _required_arguments(function) > 1
    batches = [
        np.atleast_2d(as_numbers(x, "the example")) for x in (examples if several else [examples])
    ]
    if len({len(batch) for batch in batches}) > 1:
        raise InputError(
            f"examples have shapes {[batch.shape for batch in batches]}; for each argument give a "
            "vector, or the same number of samples along the first axis"
        )
    return batches


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function may have no signature.
        return 1
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def _results(function: Callable[..., Any], arguments: list[Any]) -> list[Any]:
    try:
        returned = function(*arguments)
    except FheError:
        raise
    except (TypeError, AttributeError) as error:
        raise CompileError(
            f"the function failed on ciphertexts ({error}); give an example for each argument, "
            "and use only NumPy's operators and functions, and a Ciphertext's methods"
        ) from error
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(arguments[0].is_beside(x) for x in results):
        raise CompileError("the function must return ciphertexts computed from its arguments")
    return results
