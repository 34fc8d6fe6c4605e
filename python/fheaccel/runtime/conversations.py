"""The state that a server keeps between the steps of each generation."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.errors import MismatchError


class Conversations:
    """The latest one's is on the device. `park` takes a value to the host."""

    def __init__(self, capacity: int, park: Callable[[Value], Value]) -> None:
        self._capacity, self._park = capacity, park
        # By owner and name: the step that comes next, and what it recalls. The oldest come first.
        self._kept: OrderedDict[tuple[Hashable, str], tuple[int, Sequence[Value]]] = OrderedDict()

    def recall(self, owner: Hashable, name: str, step: int) -> Sequence[Value]:
        """It advances nothing, so a step that is refused or fails leaves the cache as it was."""
        expected, state = self._kept.get((owner, name), (0, ()))
        if step and not expected:
            raise MismatchError(
                "the server has no cache for this step: the text has ended, or the server has "
                "restarted or made room for others; generate again, with the tokens so far"
            )
        if step != expected:
            cause = "has run already" if step < expected else "comes out of order"
            raise MismatchError(f"step {step} of this text {cause}; send step {expected}")
        for key, (due, values) in [*self._kept.items()][-1:]:
            if key != (owner, name):
                self._kept[key] = due, [*map(self._park, values)]
        return state

    def keep(self, owner: Hashable, name: str, step: int, state: Sequence[Value] | None) -> None:
        """None ends it. Room is made at the cost of whoever has the most."""
        self._kept.pop((owner, name), None)
        if state is None:
            return
        if len(self._kept) >= self._capacity:
            owners = [owner, *(each for each, _ in self._kept)]
            del self._kept[max(self._kept, key=lambda key: owners.count(key[0]))]
        self._kept[owner, name] = step + 1, state

    def drop(self, owner: Hashable) -> None:
        for key in [key for key in self._kept if key[0] == owner]:
            del self._kept[key]
