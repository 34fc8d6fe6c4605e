"""The models that are projected by name, compiled as the papers run them. Most need PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from fheaccel.api.program import Program, compile
from fheaccel.core.errors import FheError
from fheaccel.models import bert as encoders
from fheaccel.models.lookup import Layout


def resnet20() -> Program:
    """On one CIFAR-10 image."""
    _require("torch", "PIL")
    from fheaccel.models import images, resnet

    model = resnet.load_weights(resnet.resnet20(), resnet.RESNET20_WEIGHTS)
    return compile(model, resnet.normalise(images.calibration_images()))


def bert() -> Program:
    """BERT-base, on 128 tokens."""
    _require("torch", "transformers")
    encoder = encoders.Encoder.load("google-bert/bert-base-uncased")
    return compile(encoder.model, encoder.calibration_batch(encoders.MOST_TOKENS))


def lookup() -> Program:
    """One query in F1's ring, among 64 ciphertexts of keys of 32 bytes. Its paper gives no size."""
    layout = Layout.of({"k" * 32: ""}, log_n=14, insecure=True)
    return replace(layout, blocks=64).compile(1)


def _require(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise FheError(
            f'this model needs {" and ".join(missing)}; run pip install ".[models]" in the checkout'
        )


BY_NAME: dict[str, Callable[[], Program]] = {"resnet20": resnet20, "bert": bert, "lookup": lookup}
