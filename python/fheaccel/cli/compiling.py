"""`fheaccel compile`: a model as a program for the server, and a spec for the client."""

import logging
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fheaccel import Program, Spec, accel, compile
from fheaccel.api.legend import Legend
from fheaccel.api.values import as_ranks
from fheaccel.cli import reading, stored
from fheaccel.cli.bert import compile_encoder
from fheaccel.cli.common import JsonOption, Target
from fheaccel.cli.gpt import compile_decoder
from fheaccel.cli.image import compile_classifier
from fheaccel.cli.output import lines_of, tell
from fheaccel.cli.resnet import compile_resnet20
from fheaccel.cli.stored import ForceOption, check_output, destination, named, store
from fheaccel.models import bert as encoders
from fheaccel.models import gpt, hub
from fheaccel.models.cheetah import lenet
from fheaccel.pipelines.inputs import load_arrays
from fheaccel.pipelines.tabular.grid import Form
from fheaccel.support.errors import InputError
from fheaccel.support.extras import require_packages

_EXPORT_SUFFIX = ".pt2"
_ALIASES = {"bert": encoders.DEFAULT_MODEL, "gpt2": gpt.DEFAULT_MODEL}


@dataclass(frozen=True)
class _Options:
    """Those that only some models take."""

    calibration: Path | None
    weights: Path | None
    tokens: int | None
    max_error: float | None
    saved: Form
    column: str | None

    def allow(self, model: str, *names: str) -> None:
        for name in "weights", "tokens", "max_error":
            if getattr(self, name) is not None and name not in names:
                raise InputError(f"{model} takes no --{name.replace('_', '-')}; leave it out")
        if "texts" not in names:
            reading.refuse_options(self.saved, self.column)


def compile_model(
    model: Annotated[
        str,
        typer.Argument(
            help="resnet20, bert, gpt2, a Hugging Face name or folder, or torch.export's .pt2.",
            show_default=False,
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            "--out", "-o", metavar="NAME", help="For NAME.program and NAME.spec, or their folder."
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Typical inputs: a folder of photos, a file of texts, or for .pt2 a .npy or .npz.",
        ),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For resnet20: a safetensors state dict.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most that a text may have.", show_default="32"),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(help="How far the outputs may be from PyTorch's. 0 keeps the finest ReLUs."),
    ] = None,
    batch: Annotated[int, typer.Option(help="The samples in an input file to plan for.")] = 1,
    ranks: Annotated[int, typer.Option(help="The ranks that will evaluate.")] = 1,
    machine: Annotated[
        str | None,
        typer.Option(metavar="CHIP", help="The ranks' costs: a file from `fheaccel calibrate`."),
    ] = None,
    column: reading.Column = None,
    encoding: reading.Encoding = None,
    separator: reading.Separator = None,
    header: reading.Header = None,
    skip_row: reading.SkipRow = None,
    keep_row: reading.KeepRow = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Server: compile a model into a program to keep, and a spec for the client."""
    if model in lenet.NAMES:
        raise InputError(
            f"{model} runs a layer at a time and shows the client each layer's values, which give "
            f"the weights away, so it makes no program; use `fheaccel run {model}`, or export the "
            "network to a .pt2 file and compile that"
        )
    is_export = model.lower().endswith(_EXPORT_SUFFIX) or os.path.isfile(model)
    name = Path(os.path.abspath(model)).stem if is_export else Path(os.path.abspath(model)).name
    stem = destination(out, Path(name or "model"))
    paths = {kind: named(stem, kind.__name__.lower()) for kind in (Program, Spec)}
    sources = [Path(model), *filter(None, (calibration, weights))]
    for kind, path in paths.items():
        check_output(path, kind.__name__, force, sources)
    saved = reading.form(encoding, separator, header, skip_row, keep_row)
    options = _Options(calibration, weights, tokens, max_error, saved, column)
    target = Target(batch=batch, ranks=as_ranks(ranks))
    target["machine"] = accel.machine(machine) if machine else None
    if model == "resnet20":
        options.allow(model, "weights", "max_error")
        program = compile_resnet20(weights, calibration, max_error, **target)[1]
    elif model not in _ALIASES and is_export:
        program = _from_export(Path(model), options, target)
    else:
        program = _from_hub(_ALIASES.get(model, model), options, target)
    tell(*lines_of(program))
    store(program, paths[Program], force)
    store(program.spec, paths[Spec], force)
    written = {
        "program": (paths[Program], "it holds the weights, and stays with the server"),
        "spec": (paths[Spec], "send it to the client"),
    }
    figures = {name: getattr(program, name) for name in ("bootstraps", "key_bytes", "peak_bytes")}
    stored.report(written, as_json, **figures)


def _from_hub(name: str, options: _Options, target: Target) -> Program:
    require_packages("models", "torch", "transformers", "PIL")
    from fheaccel.models import classifiers

    if classifiers.is_classifier(name):
        options.allow("an image classifier", "max_error")
        return compile_classifier(name, options.calibration, options.max_error, **target)[1]
    options.allow("a text model", "tokens", "texts")
    own = reading.texts(options.calibration, options.saved, options.column)
    if gpt.is_decoder(hub.config(name)):
        decoder = gpt.Decoder.load(name)
        program = compile_decoder(name, decoder, decoder.context(0, options.tokens), own, **target)
        return replace(program, legend=Legend(hub.texts(decoder.tokenizer)))
    encoder = encoders.Encoder.load(name)
    count = encoder.tokenise([""], options.tokens)["input_ids"].shape[1]
    program = compile_encoder(name, encoder, count, own, **target)
    return replace(
        program, legend=Legend(hub.texts(encoder.tokenizer), tuple(encoder.labels or ()))
    )


def _from_export(path: Path, options: _Options, target: Target) -> Program:
    options.allow("an exported model", "max_error")
    if not os.path.isfile(path):
        raise InputError(f"there is no model at {path}; write it with torch.export.save")
    if options.calibration is None:
        raise InputError(
            f"the ranges of {path} are found from typical inputs; save a batch with numpy.save, "
            "and give it as --calibration"
        )
    samples = tuple(load_arrays(options.calibration).values())
    model = _load_export(path)
    tell(f"Compiling {path}")
    return compile(model, samples, max_error=options.max_error, **target)


def _load_export(path: Path) -> Any:
    require_packages("models", "torch")
    import torch

    logging.disable(logging.WARNING)  # PyTorch logs a traceback for each format that it tries.
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.load(file)
    except Exception as error:  # The archive and each of its parts have their own.
        raise InputError(
            f"{path} is damaged, or not from torch.export.save; write it with "
            "torch.export.save(torch.export.export(model.eval(), (example,)), path)"
        ) from error
    finally:
        logging.disable(logging.NOTSET)
