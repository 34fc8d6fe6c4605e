"""Runs a function on several ranks, as torchrun would, but forked from one import of PyTorch."""

import importlib
import json
import multiprocessing
import os
import socket
import sys
import time
import traceback

import fheaccel as fa

_FORK = multiprocessing.get_context("forkserver")
_FORK.set_forkserver_preload(
    ["torch.distributed", "torch._dynamo", "fheaccel.frontend.modules", "pytest"]
)
DEADLINE = 900


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _rank_main(pipe, environment, timeout, function, arguments):
    os.environ.update(environment)
    try:
        pipe.send(function(fa.distributed.init(timeout), *arguments))
    except fa.FheError as error:
        pipe.send(error)
    except BaseException:
        pipe.send(AssertionError(traceback.format_exc()))


def outcomes(size, function, *arguments, timeout=60, ranks=None, awaited=None):
    """What `function(group, *arguments)` returns or raises on each awaited rank."""
    common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes, pipes = [], {}
    try:
        for rank in range(size) if ranks is None else ranks:
            pipes[rank], end = _FORK.Pipe(duplex=False)
            environment = {name: str(value) for name, value in (common | {"RANK": rank}).items()}
            task = end, environment, timeout, function, arguments
            processes.append(_FORK.Process(target=_rank_main, args=task))
            processes[-1].start()
            end.close()
        results, deadline = [], time.monotonic() + DEADLINE
        for rank in pipes if awaited is None else awaited:
            assert pipes[rank].poll(deadline - time.monotonic()), f"rank {rank} hangs"
            results.append(pipes[rank].recv())
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_ranks(size, function, *arguments):
    """Each rank's result. None may raise."""
    results = outcomes(size, function, *arguments)
    errors = [result for result in results if isinstance(result, Exception)]
    # A failed assertion is the cause, and the other ranks' errors its effect.
    errors.sort(key=lambda error: isinstance(error, fa.FheError))
    if errors:
        raise errors[0]
    return results


def torchrun(*options):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, options)]


if __name__ == "__main__":
    # As a process of its own: MODULE FUNCTION JSON_ARGUMENTS [TIMEOUT]
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    function(fa.distributed.init(*map(float, sys.argv[4:])), *json.loads(sys.argv[3]))
