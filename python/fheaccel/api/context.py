"""Where ciphertexts are computed on."""

from __future__ import annotations

from fheaccel.api import origins
from fheaccel.api.engine import Engine
from fheaccel.api.group import Group
from fheaccel.api.keyset import EvaluationKeys, general_uses
from fheaccel.api.startup import Startup, resolve_group
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.devices.ranks.seating import take_seat
from fheaccel.rlwe.keys import parse, stored_bytes
from fheaccel.runtime.replays import Operations
from fheaccel.schemes.evaluation.plaintexts import DEFAULT_BUDGET
from fheaccel.support.errors import MismatchError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage


@interface("device synchronize")
@survives_shortage
class Context(Engine):
    """Evaluation keys on a device, where ciphertexts are computed on. It holds no secret.

    Args:
        keys: From `SecretKey.evaluation_keys`. All but rank 0 may pass None.
        device: "cpu", "cuda", "cuda:N", or "auto" for the first GPU that works and has room.
        threads: For the CPU. By default this rank's share of the cores.
        group: From `distributed.init`, to share the work with other ranks, which all make the same
            calls.
        keyswitch: How the ranks share a key switch: "auto", "broadcast", "input-broadcast",
            "output-aggregation" or "ring".
        kernels: "default", or an accelerator's dataflows, which give the same bits: "f1",
            "reed-1024x64", "reed-512x128" or "cinnamon".

    Attributes:
        device: Where it computes: "cpu" or "cuda:N".

    Raises:
        FheError: If the device is absent or too small, or the keys are a program's.
    """

    def __init__(
        self,
        keys: EvaluationKeys | None,
        device: str = "auto",
        threads: int | None = None,
        *,
        group: Group | None = None,
        keyswitch: str = AUTO,
        kernels: str = DEFAULT_KERNELS,
    ) -> None:
        startup = Startup("Context", keys, resolve_group(group), keyswitch, kernels)
        peers, label, params = startup.peers, startup.label, startup.label.params
        if label.rotations is None:
            raise MismatchError(
                f"these keys{origins.cite(label)} serve only the program they were made for; give "
                "them to its Server, or make general ones with SecretKey.evaluation_keys()"
            )
        startup.require_ranks("call evaluation_keys")
        if keys is not None and not peers.others:
            shares = [{name: key.shape for name, key in keys.keys.items() if parse(name)[1] == 1}]
        else:
            uses = general_uses(params, label.rotations, startup.policy)
            shares = [uses.keys_of(rank) for rank in range(peers.size)]
        needed = 2 * stored_bytes(shares[peers.rank].values(), params.log_n)
        if params.bootstrap:
            needed += (DEFAULT_BUDGET * params.slots >> 15) // peers.size
        seat = take_seat(peers, device, threads, needed, "the keys")
        super().__init__(startup.evaluator(seat, shares), peers, label)
        if seat.device != "cpu":  # A CPU would gain nothing from graphs.
            budgets = peers.gather("Context", min(DEFAULT_BUDGET, (seat.room - needed) // 2))
            self.operations = Operations(self.evaluator, peers, min(budgets))

    def synchronize(self) -> None:
        """Waits for the work that has been started. On a GPU, operations return before it ends.

        Raises:
            FheError: If the device or a rank has failed.
        """
        with self.peers.in_step():
            self.evaluator.ring.synchronize()
