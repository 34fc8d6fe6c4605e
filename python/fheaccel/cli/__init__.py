"""The `fheaccel` command."""

from typing import Annotated

import typer

from fheaccel.cli import (
    bert,
    calibrate,
    client,
    compiling,
    evaluating,
    exits,
    gpt,
    image,
    info,
    inspection,
    lenet,
    lola,
    lookup,
    project,
    query,
    resnet,
    serve,
    training,
    tune,
)

app = typer.Typer(
    cls=exits.Commands,
    help="Fully homomorphic encryption on CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info.info)
app.command("compile")(compiling.compile_model)
app.command()(client.keygen)
app.command()(client.encrypt)
app.command("eval")(evaluating.evaluate)
app.command()(client.decrypt)
app.command()(serve.serve)
app.command()(query.query)
app.command()(inspection.inspect)
app.command()(project.project)
app.command()(calibrate.calibrate)
app.command()(tune.tune)
run = typer.Typer(help="Run a model encrypted, beside PyTorch.", no_args_is_help=True)
run.command()(resnet.resnet20)
run.command()(image.image)
run.command("lenet-300-100")(lenet.run)
run.command("lenet-5")(lenet.run)
run.command()(bert.bert)
run.command()(gpt.gpt2)
run.command()(lookup.lookup)
run.command()(training.helr)
run.command()(training.linreg)
run.command()(training.mlp_train)
run.command()(lola.lola_mnist)
run.command()(lola.lola_cifar)
app.add_typer(run, name="run")


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version.", callback=info.show_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    exits.run(app)
