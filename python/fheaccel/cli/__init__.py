"""The `fheaccel` command."""

import io
import sys

import typer

from fheaccel.cli import (
    bert,
    client,
    compiling,
    info,
    inspection,
    lenet,
    lola,
    lookup,
    project,
    resnet,
    server,
    training,
    tune,
)
from fheaccel.core.errors import FheError

app = typer.Typer(
    help="Fully homomorphic encryption on CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info.info)
app.command("compile")(compiling.compile_model)
app.command()(client.keygen)
app.command()(client.encrypt)
app.command("eval")(server.evaluate)
app.command()(client.decrypt)
app.command()(inspection.inspect)
app.command()(project.project)
app.command()(tune.tune)
run = typer.Typer(help="Run a model encrypted, beside PyTorch.", no_args_is_help=True)
run.command()(resnet.resnet20)
run.command("lenet-300-100")(lenet.run)
run.command("lenet-5")(lenet.run)
run.command()(bert.bert)
run.command()(lookup.lookup)
run.command()(training.helr)
run.command()(training.linreg)
run.command()(training.mlp_train)
run.command()(lola.lola_mnist)
run.command()(lola.lola_cifar)
app.add_typer(run, name="run")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A table's text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fheaccel")
    except FheError as error:
        sys.exit(f"error: {error}")
