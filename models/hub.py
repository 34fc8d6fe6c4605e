"""What the models from Hugging Face share."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fheaccel.api.legend import Texts
from fheaccel.support.errors import CompileError, FheError, InputError

_CALIBRATION_TEXT = Path(__file__).parent / "assets" / "calibration.txt"
_MOST_OWN_TEXTS = 512


def library() -> Any:
    """Transformers, quietened. It imports PyTorch."""
    import transformers

    untyped: Any = transformers
    untyped.logging.set_verbosity_error()
    untyped.logging.disable_progress_bar()
    return untyped


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except FheError:
        raise
    except Exception as error:  # The hub, the network and each file format have their own.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"cannot load the model {name!r} ({reason}); check its name and the network, or give "
            "a folder that holds it"
        ) from error


def config(name: str) -> Any:
    with loading(name):
        return library().AutoConfig.from_pretrained(name)


def tokenizer(name: str) -> Any:
    with loading(name):
        found = library().AutoTokenizer.from_pretrained(name, padding_side="right")
        if len(found) <= len(found.all_special_ids):
            raise OSError("it has no tokenizer; save one beside it")
        return found


def texts(tokenizer: Any) -> Texts:
    """For a client that has only the tokenizers package."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CompileError(
            "the model's tokenizer runs only in Python; give a model with a tokenizer.json"
        )
    return Texts(np.frombuffer(tokenizer.backend_tokenizer.to_str().encode(), np.uint8))


def calibration_texts(own: Sequence[str] = ()) -> list[str]:
    """The shipped lines, runs of them that fill a long context, and evenly spaced ones of the
    user's own."""
    lines = _CALIBRATION_TEXT.read_text(encoding="utf-8").splitlines()
    runs = [" ".join(lines[first : first + 12]) for first in range(0, len(lines), 12)]
    return [*lines, *runs, *itertools.islice(own, 0, None, -(-len(own) // _MOST_OWN_TEXTS) or 1)]


def labels(classifier: Any) -> list[str]:
    return [label for _, label in sorted(classifier.config.id2label.items())]
