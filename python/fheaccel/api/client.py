"""The client, who holds the secret."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fheaccel.api import generation, origins
from fheaccel.api.batch import Cursor, EncryptedBatch
from fheaccel.api.engine import Engine
from fheaccel.api.keyset import EvaluationKeys, require_same_secret
from fheaccel.api.secret import SecretKey
from fheaccel.api.spec import Spec
from fheaccel.api.values import Progress, check_progress, no_progress, require_type
from fheaccel.circuits import witnesses
from fheaccel.devices import backends
from fheaccel.graph.ops import Port
from fheaccel.passes import transit
from fheaccel.rlwe import consent, flooding, keys
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.arrays import Array, centred
from fheaccel.support.errors import DeviceError, FheError, InputError, RangeError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage
from fheaccel.support.text import format_bytes
from fheaccel.support.wiping import wiping

_MEMORY_SHARE = 0.5  # Of the machine's, for one batch of inputs.


@interface("decrypt encrypt evaluation_keys generate spec")
@survives_shortage
class Client:
    """A fresh secret key for one program. It encrypts inputs and decrypts results.

    Args:
        spec: The program's `spec`.
        insecure: Accepts a spec below 128-bit security, for tests. The spec comes from the server,
            so this takes the client's own consent.

    Attributes:
        spec: That spec.

    Raises:
        FheError: If the spec is insecure, or asks for keys that would weaken the secret.
    """

    def __init__(self, spec: Spec, *, insecure: bool = False) -> None:
        require_type(spec, Spec, "the argument of Client (program.spec)")
        whose = f"the program{origins.cite(spec)}"
        cure = (
            "compile it without params, or for a test pass insecure=True to Client or connect, or "
            "--insecure to keygen or query"
        )
        consent.require_secure(spec.params, insecure, whose, cure)
        consent.require_safe_keys(spec.keys, spec.params, whose)
        self.spec = spec
        self.key = SecretKey(spec.params, insecure=insecure)

    @classmethod
    def restore(cls, spec: Spec, key: SecretKey) -> Client:
        client = cls.__new__(cls)
        client.spec, client.key = spec, key
        return client

    def __repr__(self) -> str:
        return f"Client({self.spec})"

    def evaluation_keys(
        self, *, remote: bool = False, progress: Progress | None = None
    ) -> EvaluationKeys:
        """Makes exactly the keys that the program needs.

        Args:
            remote: Whether the server is another machine, so that this one's memory does not count.
            progress: Called with the fraction done and the name of what is under way.

        Returns:
            The keys, for the server. They cannot decrypt.

        Raises:
            FheError: If the program would not fit this machine, unless the server is `remote`.
        """
        check_progress(progress)
        if not remote:
            needs = self.spec.peak_bytes, "the program"
            backends.require_memory(backends.first_usable_gpu(*needs)[0], *needs)
        made = self.key.switch_keys(self.spec.keys, progress or no_progress, "auto")
        return EvaluationKeys(self.spec.params, self.key.secret_id, made, None, self.spec.ranks)

    def keys_on_demand(self, progress: Progress, device: str = "cpu") -> EvaluationKeys:
        """For a Server in this process, which asks for just those it uses, one at a time."""
        spec, key = self.spec, self.key

        class OnDemand(EvaluationKeys):
            def require(self, plan: keys.KeyPlan) -> None:
                pass

            def supply(self, plan: keys.KeyPlan) -> Iterator[tuple[str, keys.SwitchKey]]:
                return key.make_keys(plan, progress, device)

        return OnDemand(spec.params, key.secret_id, {}, None, spec.ranks)

    def encrypt(self, *inputs: Any) -> EncryptedBatch:
        """Encrypts inputs for the program.

        Args:
            *inputs: Arrays, tensors, frames or a tokenizer's batch, shaped like the calibration
                data: one sample, or a batch of any size.

        Returns:
            The encrypted batch, for a `Server` or a `Remote`.

        Raises:
            RangeError: If a value is beyond its calibrated range.
            FheError: If the inputs have another shape, or would take over half the memory.
        """
        return self._encrypted(self.spec, inputs)

    def generate(
        self,
        server: Callable[..., EncryptedBatch],
        prompt: Any,
        max_new_tokens: int = 8,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop: Collection[int] = (),
        on_token: Callable[[int], object] | None = None,
        progress: Progress | None = None,
    ) -> list[int]:
        """Continues a text with a causal language model. The server learns the number of steps.

        Args:
            server: A `Server` with this client's keys, or a `Remote`.
            prompt: One text's token ids, or a tokenizer's batch of one text.
            max_new_tokens: The most to generate. With the prompt, they must fit the context: the
                length of the calibration's texts.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            top_k: If given, only so many of the likeliest are sampled.
            seed: For sampling.
            stop: Ids that end the text, and are its last.
            on_token: Called with each new id as it comes.
            progress: As for the server, in each step.

        Returns:
            The new ids. An error or an interrupt has those so far as its `tokens`.

        Raises:
            RangeError: If the text left the ranges that the program was compiled for.
            FheError: If the program is no language model, or the text would not fit its context.
        """
        if not callable(server):
            raise InputError("the first argument of generate must be a Server, or from connect")
        check_progress(progress)
        choose = generation.Chooser(temperature, top_k, seed)
        text = generation.Text(self.spec, prompt, max_new_tokens, stop)
        conversation, options = secrets.token_hex(16), {"progress": progress} if progress else {}

        def ask(step: int, inputs: Sequence[Any]) -> EncryptedBatch:
            batch = self._encrypted(
                self.spec.step if step and self.spec.step else self.spec, inputs
            )
            cursor = Cursor(conversation, step, step == text.count - 1)
            return server(replace(batch, cursor=cursor), **options)

        def evaluate(step: int, inputs: Sequence[Any]) -> Array:
            results = ask(step, inputs)
            try:
                return np.asarray(self.decrypt(results))
            except RangeError:
                # To stop here would tell another party's server that a decryption has failed.
                for later in () if isinstance(server, Engine) else range(step + 1, text.count):
                    with suppress(FheError):
                        ask(later, text.inputs(later))
                raise

        return text.continued(evaluate, choose, on_token)

    def _encrypted(self, spec: Spec, inputs: Sequence[Any]) -> EncryptedBatch:
        packed, count = spec.pack(inputs, self.require_room)
        samples = tuple(
            [
                list(map(self.encrypt_slots, port[:, sample], *forms))
                for port, *forms in zip(packed, spec.input_levels, spec.input_strides, strict=True)
            ]
            for sample in range(packed[0].shape[1])
        )
        secret_id = self.key.secret_id
        return EncryptedBatch(spec.params, secret_id, spec.program_id, samples, False, count)

    @wiping
    def decrypt(
        self, results: EncryptedBatch, *, flood: float | None = None, signed: bool = False
    ) -> Any:
        """Decrypts a server's results.

        Args:
            results: What the server gave for this client's inputs.
            flood: As for `SecretKey.decrypt`, in the outputs' own units.
            signed: As for `SecretKey.decrypt`.

        Returns:
            A NumPy array, or a tuple of them if the program has several outputs.

        Raises:
            RangeError: If any sample left the ranges that the program was compiled for.
            FheError: If the results are of another client or program.
        """
        spec = self.spec.of(getattr(results, "program_id", ""))
        level = transit.result_level(spec.params)
        deviations = [
            self.key.deviation(level, port.slots * spec.width, stated)
            for port, stated in zip(spec.outputs, spec.deviations, strict=True)
        ]
        if flood is not None:
            flooding.check(flood, spec.params, max(map(_in_units, spec.outputs, deviations)))
        require_type(results, EncryptedBatch, "the argument of decrypt")
        forms = [
            [(level, port.slots * spec.width)] * len(port.nodes) * spec.copies
            for port in spec.outputs
        ]
        if spec.guard:
            form = transit.result_level(spec.params, is_witness=True), spec.guard.slots * spec.width
            forms.append([form] * spec.copies)
        results.require(spec.program_id, True, forms, spec.width * spec.copies)
        require_same_secret(results, self.key, "the results and this client")
        readers: list[Callable[[Value], Array]] = [
            partial(self._covered, deviation=each) for each in deviations
        ]
        ports = zip(zip(*results.samples, strict=True), [*readers, self._witness], strict=False)
        slots = [
            np.array([[*map(read, run)] for run in port]).swapaxes(0, 1) for port, read in ports
        ]
        flooded = partial(flooding.flooded, flood=flood, ring=self.key.secret.ring)
        modulus = spec.params.plain_modulus
        last = partial(centred, modulus=modulus) if signed and modulus else flooded
        return spec.results(spec.judge(slots, results.count), results.count, last)

    def _witness(self, x: Value) -> Array:
        return witnesses.unpack(self.key.decrypt_slots(x), self.spec.width)

    def _covered(self, x: Value, deviation: float) -> Array:
        slots = self.key.decrypt_slots(x)
        return flooding.covered(slots, deviation, self.key.secret) if deviation else slots

    def require_room(self, count: int) -> None:
        shared = self.spec.width * self.spec.copies
        needed = -(-count // shared) * self.spec.run_bytes
        if needed > (room := backends.host_memory(_MEMORY_SHARE)):
            raise DeviceError(
                f"{count:,} samples would take {format_bytes(needed)} encrypted, at "
                f"{shared} to a run; encrypt at most {count * room // needed:,} at a time, or "
                "compile with --batch (batch=), so that more of them share a ciphertext"
            )

    def encrypt_slots(self, slots: Array, index: int, stride: int) -> Value:
        return self.key.encrypt_slots(slots, self.spec.params.levels[index], stride)


def _in_units(port: Port, deviation: float) -> float:
    """A table shows each slot's noise in many results, whose floods would average out."""
    return (
        abs(port.unit)
        * deviation
        * (1.0 if port.table is None else float(np.linalg.norm(port.table)))
    )
