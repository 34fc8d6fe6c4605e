"""The client, who holds the secret, and the server, who holds the program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fheaccel.api.keyset import EvaluationKeys, require_same_secret
from fheaccel.api.program import Program
from fheaccel.api.secret import SecretKey
from fheaccel.api.spec import Spec
from fheaccel.api.values import Progress, no_progress, require_type
from fheaccel.compiler.executor import Ports, execute
from fheaccel.core import devices
from fheaccel.core.arrays import Array
from fheaccel.core.errors import MismatchError, MissingKeyError, ParameterError
from fheaccel.core.params import Params
from fheaccel.schemes.ckks.encoding import encode
from fheaccel.schemes.ckks.encrypted import EncryptedEvaluator, moved
from fheaccel.schemes.ckks.evaluator import Value
from fheaccel.schemes.ckks.plaintexts import Plaintexts


@dataclass(frozen=True, eq=False, repr=False)
class EncryptedBatch:
    """A program's inputs or its results, on their way between client and server."""

    params: Params
    _secret_id: str
    _program_id: str
    _samples: tuple[Ports, ...]
    _is_result: bool
    _batched: bool

    def __len__(self) -> int:
        return len(self._samples)

    def __repr__(self) -> str:
        return (
            f"EncryptedBatch({'results' if self._is_result else 'inputs'} of {len(self)} samples)"
        )

    def _require(self, spec: Spec, is_result: bool) -> None:
        if self._program_id != spec._program_id:
            raise MismatchError(
                "the batch belongs to another program; encrypt with a Client of this program's spec"
            )
        if self._is_result != is_result:
            held, cure = (
                ("results", "decrypt them")
                if self._is_result
                else ("inputs", "give them to the server")
            )
            raise MismatchError(f"the batch holds the program's {held}; {cure}")


class Client:
    """A fresh secret key for the program that `spec` describes.

    The spec comes from the server, so insecure parameters need the client's own consent.
    """

    def __init__(self, spec: Spec, *, insecure: bool = False) -> None:
        require_type(spec, Spec, "the argument of Client (program.spec)")
        if not (spec.params.secure or insecure is True):
            raise ParameterError(
                f"the program has insecure parameters ({spec.params}); compile it without params, "
                "or for a test pass insecure=True to Client"
            )
        self.spec = spec
        self._key = SecretKey(spec.params)

    @classmethod
    def _restore(cls, spec: Spec, key: SecretKey) -> Client:
        client = cls.__new__(cls)
        client.spec, client._key = spec, key
        return client

    def __repr__(self) -> str:
        return f"Client({self.spec})"

    def evaluation_keys(
        self, *, remote: bool = False, progress: Progress | None = None
    ) -> EvaluationKeys:
        """Exactly the keys that the program needs.

        Raises DeviceError first if the program would not fit this machine, unless the server is
        `remote`.
        """
        if not remote:
            devices.choose_device("auto", self.spec._peak_bytes, "the program")
        made = self._key._switch_keys(self.spec._keys, progress or no_progress)
        return EvaluationKeys(self.spec.params, self._key._secret_id, made, None)

    def encrypt(self, *inputs: Any) -> EncryptedBatch:
        """Arrays or tensors shaped like the calibration data, with any batch size."""
        spec = self.spec
        packed, batched = spec._pack(inputs)
        samples = tuple(
            [
                list(map(self._encrypt_slots, port[:, sample], levels))
                for port, levels in zip(packed, spec._input_levels, strict=True)
            ]
            for sample in range(packed[0].shape[1])
        )
        secret_id = self._key._secret_id
        return EncryptedBatch(spec.params, secret_id, spec._program_id, samples, False, batched)

    def decrypt(self, results: EncryptedBatch) -> Any:
        """An array, or a tuple of them if the program has several outputs."""
        require_type(results, EncryptedBatch, "the argument of decrypt")
        results._require(self.spec, is_result=True)
        require_same_secret(results, self._key, "the results and this client")
        slots = [
            np.array([[self._key._decrypt_slots(x) for x in sample] for sample in port]).swapaxes(
                0, 1
            )
            for port in zip(*results._samples, strict=True)
        ]
        return self.spec._unpack(slots, results._batched)

    def _encrypt_slots(self, slots: Array, index: int) -> Value:
        secret, level = self._key._secret, self.spec.params._levels[index]
        plaintext = encode(secret.ring, secret.chain.basis(level.bits), slots, level.scale)
        return Value(secret.encrypt_plaintext(plaintext), level, len(slots))


class Server:
    """Runs a program on encrypted inputs. It holds no secret; the options are as for Context."""

    def __init__(
        self,
        program: Program,
        keys: EvaluationKeys,
        device: str = "auto",
        threads: int | None = None,
    ) -> None:
        require_type(program, Program, "program")
        require_type(keys, EvaluationKeys, "keys")
        _require_keys(program, keys)
        device = devices.choose_device(device, program.peak_bytes, "the program")
        self._program, self._keys = program, keys
        ring = devices.make_ring(program.params._chain, device, threads)
        self._evaluator = EncryptedEvaluator(program.params, keys._keys, ring)

        # Encoding the weights anew each time is a few percent of a CPU's time but most of a GPU's.
        needs = program._needs
        room = devices.memory_of(device) - program.peak_bytes
        keep_weights = device != "cpu" and needs.weight_bytes <= room
        budget = needs.bootstrap_bytes + needs.weight_bytes
        self._evaluator.plaintexts = Plaintexts(ring, budget, keep_weights)
        for name in needs.keys:
            self._evaluator.load_key(name)

    @property
    def device(self) -> str:
        return self._evaluator.ring.device

    def __repr__(self) -> str:
        return f"Server({self.device}: {self._evaluator.ring.description})"

    def __call__(
        self, inputs: EncryptedBatch, *, progress: Progress | None = None
    ) -> EncryptedBatch:
        require_type(inputs, EncryptedBatch, "a server's input (client.encrypt)")
        inputs._require(self._program.spec, is_result=False)
        require_same_secret(inputs, self._keys, "the inputs and the server's keys")
        placement, elapsed = self._program._placement, self._program._needs.elapsed
        ring, host = self._evaluator.ring, devices.host_ring(self._program.params._chain)
        results: list[Ports] = []
        report = progress or no_progress

        def observe(index: int, values: Mapping[int, Value]) -> None:
            done = len(results) + elapsed[index] / max(elapsed[-1], 1)
            report(done / len(inputs), placement.steps[index].node.name)

        for sample in inputs._samples:
            operands = [[moved(x, ring) for x in port] for port in sample]
            outputs = execute(self._evaluator, placement, operands, observe)
            results.append([[moved(x, host) for x in port] for port in outputs])
        report(1.0, "done")
        return replace(inputs, _samples=tuple(results), _is_result=True)


def _require_keys(program: Program, keys: EvaluationKeys) -> None:
    cure = "make them with Client(program.spec).evaluation_keys()"
    if keys.params != program.params:
        raise MismatchError(f"the keys and the program have different parameters; {cure}")
    for name, shape in program._needs.keys.items():
        key = keys._keys.get(name)
        if key is None or key.shape | shape != key.shape:
            raise MissingKeyError(f"the keys lack {name!r}, which the program needs; {cure}")
