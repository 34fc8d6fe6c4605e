"""Choosing a device, and knowing how much memory it has."""

from __future__ import annotations

import ctypes.util
import functools
import logging
import numbers
import os
import re
import resource
import shutil
from pathlib import Path
from weakref import WeakValueDictionary

from fheaccel import _native as native
from fheaccel.devices import self_check
from fheaccel.params.chain import Chain
from fheaccel.support.errors import DeviceError, InputError
from fheaccel.support.text import format_bytes

DEFAULT_KERNELS = "default"
KERNELS = tuple(native.kernel_sets())

_MAX_THREADS = 1024
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # On the PCI bus.

_host_rings: WeakValueDictionary[Chain, native.Ring] = WeakValueDictionary()


def cores() -> list[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_threads() -> int:
    return len(cores())


def instruction_set() -> str:
    supported = native.cpu_instruction_sets()
    chosen = os.environ.get("FHEACCEL_CPU") or supported[0]
    if chosen not in supported:
        raise DeviceError(f"FHEACCEL_CPU is {chosen!r}; this processor runs {', '.join(supported)}")
    return chosen


def host_memory(part: float = 1.0) -> int:
    """A part of the physical memory or the container's, as far as the process's own limit goes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    limits = [round(part * limit) for limit in limits]
    if (limit_bytes := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(limit_bytes - _idle_addresses())
    return min(limits)


def _idle_addresses() -> int:
    """The bytes that are mapped and not resident, such as most of a library's."""
    if not os.access(path := Path("/proc/self/statm"), os.R_OK):
        return 0
    mapped, resident = map(int, path.read_text().split()[:2])
    return (mapped - resident) * os.sysconf("SC_PAGE_SIZE")


def memory_of(device: str) -> int:
    if device == "cpu":
        return host_memory()
    try:
        return native.cuda_free_bytes(int(device.removeprefix("cuda:")))
    except DeviceError as error:
        raise DeviceError(f"cannot use {device}: {error}, or choose another device") from None


def require_memory(device: str, needed: int, what: str) -> None:
    if needed > (available := memory_of(device)):
        cure = "use a larger machine," if device == "cpu" else "free some, or use a larger GPU"
        raise DeviceError(
            f"{what} would take {format_bytes(needed)} of memory, and "
            f"{'this machine' if device == 'cpu' else device} has {format_bytes(available)}; "
            f"{cure} or a smaller model, depth or set of rotations"
        )


def parse_device(device: str) -> tuple[str, int | None]:
    """Its kind, "auto", "cpu" or "cuda", and a GPU's index if that is given."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))
    if match is None:
        raise DeviceError(f"unknown device {device!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return match[0].partition(":")[0], None if match[1] is None else int(match[1])


def choose_device(device: str, needed: int, what: str) -> str:
    """The name, "cpu" or "cuda:N", of a device that exists and has room for `needed` bytes."""
    kind, index = parse_device(device)
    if kind == "auto":
        chosen, problem = first_usable_gpu(needed, what)
        if chosen == "cpu" and has_card():
            say_why_on_cpu(problem)
    else:
        chosen = "cpu" if kind == "cpu" else _cuda_device(index or 0)
    require_memory(chosen, needed, what)
    return chosen


def first_usable_gpu(needed: int, what: str) -> tuple[str, str]:
    """Or "cpu", and why there is none."""
    status = native.cuda_status()
    problems = [status.problem] if status.problem else []
    for index, gpu in enumerate(status.devices):
        try:
            if gpu.problem:
                raise DeviceError(f"cannot use cuda:{index}: {gpu.problem}")
            require_memory(f"cuda:{index}", needed, what)
            return f"cuda:{index}", ""
        except DeviceError as error:  # Another process may hold it exclusively, or have filled it.
            problems.append(str(error))
    return "cpu", problems[0]


def has_card() -> bool:
    """Whether the machine has an NVIDIA GPU that the user has not hidden, usable or not."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not is_hidden and bool(native.cuda_status().devices or _shows_signs_of_a_card())


@functools.cache
def _shows_signs_of_a_card() -> bool:
    """For when there is no CUDA to ask. WSL and some containers show no bus."""
    on_the_bus = any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )
    return on_the_bus or bool(shutil.which("nvidia-smi") or ctypes.util.find_library("cuda"))


@functools.cache  # So that it is said once.
def say_why_on_cpu(problem: str) -> None:
    logging.getLogger("fheaccel").warning("Running on the CPU: %s.", problem)


def cuda_problem(index: int) -> str:
    status = native.cuda_status()
    if index < len(status.devices):
        return status.devices[index].problem
    return status.problem or f"the last one here is cuda:{len(status.devices) - 1}"


def _cuda_device(index: int) -> str:
    if problem := cuda_problem(index):
        raise DeviceError(
            f"cannot use cuda:{index}: {problem}; or choose the device 'cpu' or 'auto'"
        )
    return f"cuda:{index}"


def check_threads(threads: int | None) -> int:
    if threads is None:
        return default_threads()
    if not (isinstance(threads, numbers.Integral) and 1 <= threads <= _MAX_THREADS):
        raise InputError(f"threads is {threads!r}; use a whole number from 1 to {_MAX_THREADS}")
    return int(threads)


def check_kernels(kernels: str) -> None:
    if not (isinstance(kernels, str) and kernels in KERNELS):
        raise InputError(f"kernels is {kernels!r}; use one of {', '.join(map(repr, KERNELS))}")


def make_ring(
    chain: Chain, device: str, threads: int | None, kernels: str = DEFAULT_KERNELS
) -> native.Ring:
    threads = check_threads(threads)
    if device == "cpu":
        return native.Ring.cpu(chain.log_n, chain.primes, threads, instruction_set(), kernels)
    index = int(device.removeprefix("cuda:"))
    self_check.require_the_cpus_bits(index, chain.log_n)
    return native.Ring.cuda(chain.log_n, chain.primes, index, kernels)


def host_ring(chain: Chain) -> native.Ring:
    """Where keys and ciphertexts live outside a context."""
    ring = _host_rings.get(chain)
    if ring is None:
        ring = _host_rings[chain] = make_ring(chain, "cpu", None)
    return ring
