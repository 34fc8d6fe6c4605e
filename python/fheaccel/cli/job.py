"""Runs a program on the ranks, as its server or as both parties. Rank 0 is then the client."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fheaccel import Client, Program, Server
from fheaccel.api.group import Group
from fheaccel.api.values import no_progress
from fheaccel.cli import common
from fheaccel.cli.checkpoint import Checkpoint
from fheaccel.cli.progress import progress_bar
from fheaccel.devices import backends, dataflows
from fheaccel.devices.ranks.seating import take_seat
from fheaccel.support.arrays import Array
from fheaccel.support.text import format_bytes

_T = TypeVar("_T")


@dataclass(frozen=True)
class Outcome:
    results: Array
    figures: dict[str, Any]  # As --json reports them.

    def __str__(self) -> str:
        figures, ranks = self.figures, self.figures["ranks"]
        place = figures["device"] if ranks == 1 else f"{ranks} ranks ({figures['device']})"
        sent = sum(kind["bytes"] for kind in figures["traffic"].values())
        return (
            f"{figures['seconds']:.1f} s on {place}, after {figures['key_seconds']:.1f} s for "
            f"keys; peak memory {format_bytes(figures['peak_bytes'])}"
            + (f" in all; {format_bytes(sent)} between ranks" if ranks > 1 else "")
        )


class Job:
    def __init__(
        self, group: Group, device: str, threads: int | None, keyswitch: str, kernels: str
    ) -> None:
        """Refuses bad options before any long work."""
        self.group, self._options = group, (device, threads)
        self.keyswitch, self._kernels = keyswitch, kernels
        group.peers.together("run", lambda: dataflows.check_keyswitch(keyswitch))
        group.peers.together("run", lambda: backends.check_kernels(kernels))
        if backends.parse_device(device)[0] == "auto":
            backends.check_threads(threads)
        else:
            take_seat(group.peers, device, threads, 0, "the program")

    def on_rank_0(self, step: Callable[[], _T]) -> _T | None:
        return self.group.peers.together("run", step if self.group.rank == 0 else lambda: None)

    def suit_keys_for(self, ranks: int | None) -> None:
        """Rank 0 says how many ranks the keys were made for."""
        made_for = self.group.peers.gather("run", ranks)[0]
        if self.keyswitch == dataflows.AUTO and self.group.size not in (1, made_for):
            self.keyswitch = dataflows.INPUT_BROADCAST  # It needs no keys of its own.

    def run(self, program: Program, inputs: Any, checkpoint: Checkpoint | None = None) -> Outcome:
        """On rank 0, while the others `assist`."""
        recall = checkpoint.recall if checkpoint else lambda _, make: make()
        start = time.perf_counter()
        client = recall("client", lambda: Client(program.spec))
        with progress_bar("keys") as progress:
            if checkpoint:
                keys = recall("keys", lambda: client.evaluation_keys(progress=progress))
            else:
                keys = client.keys_on_demand(progress, self._options[0])
            server = self.server(program, keys)
        del keys
        key_seconds = time.perf_counter() - start

        encrypted = recall("inputs", lambda: client.encrypt(inputs))
        start = time.perf_counter()
        with progress_bar("layers") as progress:
            if checkpoint:
                answer = server.resume(encrypted, progress, checkpoint.latest(), checkpoint.keep)
            else:
                answer = server(encrypted, progress=progress)
        times = {"seconds": time.perf_counter() - start, "key_seconds": key_seconds}
        figures = times | self.figures(server) | describe(program)
        return Outcome(client.decrypt(answer), figures)

    def assist(self, with_checkpoint: bool = False) -> None:
        server = self.server(None, None)
        if with_checkpoint:
            server.resume(None, no_progress, None, lambda _: None)
        else:
            server(None)
        self.figures(server)

    def server(self, program: Program | None, keys: Any) -> Server:
        return Server(
            program,
            keys,
            *self._options,
            group=self.group,
            keyswitch=self.keyswitch,
            kernels=self._kernels,
        )

    def figures(self, server: Server) -> dict[str, Any]:
        own = [server.device, common.peak_memory()]
        used, peaks = zip(*self.group.peers.gather("run", own), strict=True)
        return {
            "peak_bytes": sum(peaks),
            "device": ", ".join(dict.fromkeys(used)),
            "ranks": self.group.size,
            "keyswitch": self.keyswitch,
            "kernels": self._kernels,
            "traffic": server.traffic(),
        }


def describe(program: Program) -> dict[str, Any]:
    params = program.params
    return {
        "bootstraps": program.bootstraps,
        "levels": params.depth,
        "log_n": params.log_n,
        "log_pq": params.log_pq,
    }
