"""Gives each rank a device, and links them."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fheaccel import _native as native
from fheaccel.devices import backends, nccl
from fheaccel.devices.ranks.peers import Peers
from fheaccel.support.errors import DeviceError
from fheaccel.support.text import format_bytes

_CALL = "the choice of devices"


@dataclass(frozen=True)
class Seat:
    device: str
    threads: int
    room: int  # The bytes that this rank can count on, beside those that share its memory.


def take_seat(peers: Peers, device: str, threads: int | None, needed: int, what: str) -> Seat:
    """All the ranks take GPUs, or all the CPU."""
    if peers.size == 1:
        chosen = backends.choose_device(device, needed, what)
        return Seat(chosen, backends.check_threads(threads), backends.memory_of(chosen))
    (kind, index), count = peers.together(
        _CALL, lambda: (backends.parse_device(device), backends.check_threads(threads))
    )
    peers.agree(_CALL, {"kinds of device": kind}, "give them all the same")
    hosts, cores, needs = zip(
        *peers.gather(_CALL, [_host(), backends.cores(), needed]), strict=True
    )
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[peers.rank]]
    if threads is None:
        rivals = sum(not set(cores[rank]).isdisjoint(cores[peers.rank]) for rank in neighbours)
        count = max(count // rivals, 1)

    if kind != "cpu":
        offers = peers.gather(_CALL, _gpu_offer(index, neighbours.index(peers.rank)))
        problem = _gpu_problem(offers, needs, what)
        if problem is None:
            own = offers[peers.rank]
            sharers = sum(offer["uuid"] == own["uuid"] for offer in offers)
            if len({offer["uuid"] for offer in offers}) < peers.size:
                nccl.allow_sharing(peers.rank, len(neighbours) == peers.size)
            return Seat(own["device"], count, own["free"] // sharers)
        if kind == "cuda":
            raise DeviceError(f"{problem}, or choose the device 'cpu'")
        if peers.rank == 0 and any(offer["present"] for offer in offers):
            backends.say_why_on_cpu(problem)

    total = sum(needs[rank] for rank in neighbours)
    room = backends.host_memory(needed / total if total else 1.0)

    def require_room() -> None:
        if needed > room:
            raise DeviceError(
                f"{what} would take {format_bytes(needed)} of memory on this rank and "
                f"{format_bytes(total)} on its host, which leaves it {format_bytes(room)}; use "
                "more hosts, or keyswitch='broadcast', which holds each key only once"
            )

    peers.together(_CALL, require_room)
    return Seat("cpu", count, room)


def link(peers: Peers, ring: native.Ring) -> native.Communicator | None:
    if peers.gloo is None:
        return None
    if ring.device == "cpu":
        return native.HostCommunicator(peers.rank, peers.size, peers.host_link().start)
    unique_id = peers.gather(_CALL, native.nccl_unique_id().hex() if peers.rank == 0 else None)[0]
    communicator = native.NcclCommunicator(ring, peers.rank, peers.size)
    peers.gloo.watchdog.watch(communicator)
    communicator.connect(bytes.fromhex(unique_id))
    return communicator


def _host() -> str:
    """A container has a name and a memory limit of its own; two hosts may have one name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")


def _gpu_offer(index: int | None, position: int) -> dict[str, Any]:
    gpus = native.cuda_status().devices
    usable = [i for i, gpu in enumerate(gpus) if not gpu.problem] or [0]
    index = usable[position % len(usable)] if index is None else index
    try:
        if problem := backends.cuda_problem(index):
            raise DeviceError(f"cannot use cuda:{index}: {problem}; give every rank a GPU")
        nccl.version()
        device = f"cuda:{index}"
        return {
            "present": True,
            "device": device,
            "uuid": gpus[index].uuid,
            "free": backends.memory_of(device),
        }
    except DeviceError as error:
        return {"present": backends.has_card(), "problem": str(error)}


def _gpu_problem(offers: Sequence[dict[str, Any]], needs: Sequence[int], what: str) -> str | None:
    for rank, offer in enumerate(offers):
        if "problem" in offer:
            return f"on rank {rank}: {offer['problem']}"
    for rank, offer in enumerate(offers):
        total = sum(n for n, o in zip(needs, offers, strict=True) if o["uuid"] == offer["uuid"])
        if total > offer["free"]:
            return (
                f"{what} would take {format_bytes(total)} of rank {rank}'s {offer['device']}, "
                f"which has {format_bytes(offer['free'])}; use more GPUs"
            )
    return None
