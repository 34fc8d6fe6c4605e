"""What a release promises. A line may be added to public.txt, and none taken away."""

import dataclasses
import inspect
import typing
from pathlib import Path
from unittest import mock

import typer

import fheaccel as fa
from fheaccel import cli
from fheaccel.accel import chip_file
from fheaccel.accel.chip import Chip
from fheaccel.devices import backends, dataflows
from fheaccel.models import images, resnet
from fheaccel.models.cheetah import layer_shapes
from fheaccel.runtime.profiles import tracks

MODULES = fa, fa.accel, fa.distributed, images, resnet
CONSTRUCTED = fa.SecretKey, fa.Context, fa.Client, fa.Server
OPERATORS = {"call", "len", "neg", "pow", "truediv", "add", "radd", "sub", "rsub", "mul", "rmul"}


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def objects():
    """One of each class, since some attributes exist only on an instance."""
    params = fa.Params.ckks(depth=1, log_n=10, insecure=True)
    secret = fa.SecretKey(params)
    context = fa.Context(keys := secret.evaluation_keys(), device="cpu")
    program = fa.compile(lambda x: x * x, [1.0], params=params)
    client = fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client.evaluation_keys(), device="cpu")
    with fa.profile() as profile:
        batch = server(client.encrypt([1.0]))
    yield from (params, secret, secret.public_key(), secret.encrypt([1]), secret.encrypt_gsw(1))
    yield from (keys, context, program, program.spec, client, server, batch, fa.distributed.init())
    yield from (program.report(), program.report().layers[0])
    yield from (profile, profile.kernels[0], fa.accel.project(profile, "f1"))
    yield fa.accel.machine("h100-8")
    with mock.patch("fheaccel.serve.remote.Link"), mock.patch("fheaccel.serve.remote._credential"):
        yield fa.connect("localhost", client)


def python_lines():
    made = {type(obj): obj for obj in objects()}
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            assert not inspect.isclass(value) or value in (*made, fa.FheError, fa.RangeError), name
            is_called = inspect.isfunction(value) or value in CONSTRUCTED
            yield f"{module.__name__}.{name}{signature(value) if is_called else ''}"
    for kind, obj in made.items():
        for name in dir(obj):
            if not name.startswith("_"):
                value = getattr(obj, name)
                yield f"{kind.__name__}.{name}{signature(value) if callable(value) else ''}"
            elif name.startswith("__") and name.strip("_") in OPERATORS:
                yield f"{kind.__name__}.{name}{signature(getattr(obj, name))}"


def command_lines(command, words):
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, f"{words} {name}")
    for place, p in enumerate(command.params, 1):
        if p.param_type_name == "argument":
            operand = p.name.upper() + " ..." * (p.nargs < 0)
            yield f"{words}: {place}. {operand if p.required else f'[{operand}]'}"
        else:
            default = "" if p.default is False or p.default in (None, "") else f" = {p.default}"
            yield f"{words}: {' '.join(p.opts + p.secondary_opts)}{default}"


def chip_keys(kind, prefix):
    for name, hint in typing.get_type_hints(kind).items():
        if not kind.__dataclass_fields__[name].metadata.get("is_key", True):
            continue
        tables = [*filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint)))]
        yield from chip_keys(tables[0], f"{prefix}{name}.") if tables else [prefix + name]


def lines():
    names = {
        "chip": chip_file.names(),
        "chip key": chip_keys(Chip, ""),
        "workload": cli.project._NAMES,
        "network": layer_shapes.NAMES,
        "kernels": backends.KERNELS,
        "keyswitch": dataflows.CHOICES,
        "kernel kind": tracks.KINDS,
    }
    yield from python_lines()
    yield from command_lines(typer.main.get_command(cli.app), "fheaccel")
    yield from (f"{what}: {name}" for what, each in names.items() for name in each)


def test_the_interface_is_as_promised():
    promised = {*Path(__file__).with_name("public.txt").read_text().splitlines()}
    found = {*lines()}
    assert not promised - found, "these were promised"
    assert not found - promised, "hide these, or add them to public.txt"


def test_the_packages_show_nothing_else():
    for module in fa, fa.accel, fa.distributed:
        assert {name for name in dir(module) if not name.startswith("_")} == {*module.__all__}
