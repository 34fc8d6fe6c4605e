"""Where ciphertexts are computed on."""

from __future__ import annotations

from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.values import require_type
from fheaccel.core import devices
from fheaccel.core.errors import MismatchError
from fheaccel.schemes.ckks.encrypted import EncryptedEvaluator
from fheaccel.schemes.ckks.plaintexts import DEFAULT_BUDGET


class Context:
    """Evaluation keys on a device: "auto", "cpu", "cuda" or "cuda:N". It holds no secret.

    "auto" takes a GPU if there is one that is supported and has room. `threads` is for the CPU,
    and defaults to all its cores.
    """

    def __init__(
        self, keys: EvaluationKeys, device: str = "auto", threads: int | None = None
    ) -> None:
        require_type(keys, EvaluationKeys, "keys")
        if keys._rotations is None:
            raise MismatchError(
                "these keys serve only the program they were made for; give them to its Server, "
                "or make general ones with SecretKey.evaluation_keys()"
            )
        params = keys.params
        needed = 2 * keys._stored_bytes
        if params.bootstrap:
            needed += DEFAULT_BUDGET * params.slots >> 15
        device = devices.choose_device(device, needed, "the keys")
        ring = devices.make_ring(params._chain, device, threads)
        self._keys = keys
        self._evaluator = EncryptedEvaluator(params, keys._keys, ring)

    @property
    def device(self) -> str:
        return self._evaluator.ring.device

    def synchronize(self) -> None:
        """Waits for the work that has been started; on a GPU, operations return before it ends."""
        self._evaluator.ring.synchronize()

    def __repr__(self) -> str:
        return f"Context({self.device}: {self._evaluator.ring.description})"
