"""`fheaccel run gpt2`: a language model continues a text, encrypted, beside PyTorch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Unpack

import typer

from fheaccel import Client, EncryptedBatch, Program, Server, compile, distributed
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.cli import common, reading
from fheaccel.cli.job import Job, describe
from fheaccel.cli.output import lines_of, show, show_json, tell
from fheaccel.cli.progress import progress_bar
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.models import gpt
from fheaccel.support.errors import InputError
from fheaccel.support.extras import require_packages
from fheaccel.support.text import format_bytes


@dataclass(frozen=True)
class _Task:
    decoder: gpt.Decoder
    program: Program
    prompt: list[int]
    count: int


def gpt2(
    prompt: Annotated[str, typer.Argument(help="The text to continue.", show_default=False)],
    model: Annotated[
        str, typer.Option(metavar="ID", help="A causal language model's name, or its folder.")
    ] = gpt.DEFAULT_MODEL,
    new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most to add.")] = 8,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The tokens to compile for.",
            show_default="the least of 32, 64, ... 512 that fits",
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="More text to calibrate on: lines, CSV or TSV."),
    ] = None,
    column: reading.Column = None,
    encoding: reading.Encoding = None,
    separator: reading.Separator = None,
    header: reading.Header = None,
    skip_row: reading.SkipRow = None,
    keep_row: reading.KeepRow = None,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Continue a text with a language model, encrypted at 128-bit security.

    Under torchrun, the ranks share the work.
    """
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    saved = reading.form(encoding, separator, header, skip_row, keep_row)
    read = partial(reading.texts, calibration, saved, column)
    task = job.on_rank_0(lambda: _prepare(prompt, model, new_tokens, context, read, job.group.size))
    if task:
        return _generate(job, task, device, as_json)
    server = job.server(None, None)
    while job.group.peers.gather("run", None)[0]:
        server(None)
    job.figures(server)


def compile_decoder(
    name: str, decoder: gpt.Decoder, context: int, own: list[str], **target: Unpack[common.Target]
) -> Program:
    tell(f"Compiling {name} for a context of {context} tokens")
    return compile(decoder.model, decoder.calibration_batch(context, own), **target)


def _prepare(
    text: str, name: str, count: int, context: int | None, read: Callable[[], list[str]], ranks: int
) -> _Task:
    require_packages("models", "torch", "transformers")
    own, decoder = read(), gpt.Decoder.load(name)
    if not (prompt := decoder.ids(text)):
        raise InputError("the prompt is empty; give a few words to continue")
    context = decoder.context(len(prompt) + count, context)
    program = compile_decoder(name, decoder, context, own, batch=1, ranks=ranks)
    tell(*lines_of(program))
    # A text outside the calibrated ranges is found now, not after minutes of evaluation.
    program.generate(prompt, count, stop=decoder.stop)
    return _Task(decoder, program, prompt, count)


def _generate(job: Job, task: _Task, device: str, as_json: bool) -> None:
    decoder, client = task.decoder, Client(task.program.spec)
    expected, decode = decoder.greedy(task.prompt, task.count), decoder.tokenizer.decode
    times, tokens = [time.perf_counter()], list[int]()
    with progress_bar("keys") as progress:
        server = job.server(task.program, client.keys_on_demand(progress, device))
    times.append(time.perf_counter())

    def on_token(token: int) -> None:
        tokens.append(token)
        times.append(time.perf_counter())
        (tell if as_json else show)(
            f"{times[-1] - times[-2]:6.1f} s  {decode(task.prompt + tokens)}"
        )

    step = partial(_step, job, server)
    client.generate(step, task.prompt, task.count, stop=decoder.stop, on_token=on_token)
    job.group.peers.gather("run", False)
    for_keys, for_prompt, *later = (end - start for start, end in pairwise(times))
    figures, each = job.figures(server), sum(later) / len(later) if later else None
    if as_json:
        assert task.program.step
        texts = {"prompt": decode(task.prompt), "text": decode(tokens)}
        found = {"tokens": tokens, "pytorch_tokens": expected, "seconds_per_token": each}
        seconds = {"seconds": times[-1] - times[1], "prompt_seconds": for_prompt}
        sizes = describe(task.program) | {"bootstraps_per_token": task.program.step.bootstraps}
        return show_json(texts | found | seconds | {"key_seconds": for_keys} | figures | sizes)
    show("PyTorch gives " + ("the same" if tokens == expected else repr(decode(expected))))
    rate = f", and {each:.1f} s for each further token" if each else ""
    peak = format_bytes(figures["peak_bytes"])
    show(f"{for_prompt:.1f} s for the prompt{rate}, on {figures['device']}; peak memory {peak}")


def _step(job: Job, server: Server, inputs: EncryptedBatch) -> EncryptedBatch:
    job.group.peers.gather("run", True)
    if inputs.cursor and inputs.cursor.step:
        return server(inputs)
    with progress_bar("prompt") as progress:
        return server(inputs, progress=progress)
