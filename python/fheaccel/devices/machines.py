"""What work and transfers cost on some ranks, which is what a plan for them is chosen by."""

from __future__ import annotations

from dataclasses import dataclass

from fheaccel.support.interface import interface

LOG_N = 16


@interface("embedding latency launch limb ntt")
@dataclass(frozen=True)
class Machine:
    """The costs that `compile` plans by. Made by `fheaccel.accel.machine`.

    Attributes:
        ntt: Seconds for one device to transform a limb of 2^16 words.
        limb: Seconds for it to receive one.
        latency: Seconds that any transfer takes besides.
        launch: Seconds that any kernel takes besides.
        embedding: Seconds of encoding a full plaintext that every rank repeats in every run.
    """

    ntt: float
    limb: float
    latency: float
    launch: float = 0.0
    embedding: float = 0.0

    def transfer(self, log_n: int, limbs: float, rounds: float) -> float:
        """For one rank, in the units of params.cost."""
        return (limbs * self.limb + rounds * self.latency * 2.0 ** (LOG_N - log_n)) / self.ntt

    def launches(self, log_n: int, count: float) -> float:
        return count * self.launch * 2.0 ** (LOG_N - log_n) / self.ntt


# One thread a rank, on one host; and H100s on a switch, as their chip file has them.
CPUS = Machine(ntt=110e-6, limb=40e-6, latency=150e-6, embedding=1e-3)
GPUS = Machine(ntt=0.224e-6, limb=0.583e-6, latency=8e-6, launch=2.67e-6)


def usual(device: str) -> Machine:
    return CPUS if device == "cpu" else GPUS
