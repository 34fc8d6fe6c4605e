"""`fheaccel inspect`: what a file holds, and nothing that is secret."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fheaccel import Ciphertext, Client, EncryptedBatch, EvaluationKeys, Program, Spec
from fheaccel.api import files
from fheaccel.api.legend import Pictures, Texts
from fheaccel.api.records import holds_secret, params_of
from fheaccel.cli.common import JsonOption
from fheaccel.cli.output import show, show_json
from fheaccel.formats import container
from fheaccel.rlwe import keys
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.support.text import format_bytes

_TAKES: dict[type, str] = {Pictures: "photos", Texts: "text"}


def inspect(
    file: Annotated[Path, typer.Argument(help="Any that fheaccel wrote.", show_default=False)],
    as_json: JsonOption = False,
) -> None:
    """Describe a file, and check all of it for damage."""
    facts = describe(file)
    if as_json:
        show_json(facts)
        return
    for name in "log_n", "log_pq", "secure":  # The parameters say them.
        facts.pop(name, None)
    for name, value in facts.items():
        if value is None:
            continue
        text = format_bytes(value) if name.endswith("bytes") else str(value)
        text = ("no", "yes")[value] if isinstance(value, bool) else text
        show(f"{name.replace('_', ' '):<14} {text}")


def describe(path: Path) -> dict[str, Any]:
    file = container.Reader(path)
    obj = files.read(file)
    if not holds_secret(obj):  # Loading has read all of that, and another copy would linger.
        file.verify()
    facts: dict[str, Any] = {
        "kind": file.kind,
        "version": file.version,
        "bytes": file.size,
        "holds_secret": holds_secret(obj),
    }
    if isinstance(obj, Profile):
        places = dict.fromkeys(track.measured_on for track in obj.tracks if track.measured_on)
        facts["parameters"] = "; ".join(dict.fromkeys(track.parameters for track in obj.tracks))
        return facts | {"measured_on": ", ".join(places) or None, "seconds": obj.seconds}
    params = params_of(obj)
    facts |= {
        "parameters": repr(params),
        "log_n": params.log_n,
        "log_pq": params.log_pq,
        "secure": params.secure,
    }
    parts = [obj.spec, obj.key] if isinstance(obj, Client) else [obj]
    for part in parts:
        for name, attribute in ("program_id", "program_id"), ("key_id", "secret_id"):
            if hasattr(part, attribute):
                facts[name] = getattr(part, attribute)
    return facts | _particulars(parts[0])


def _particulars(obj: Any) -> dict[str, Any]:
    match obj:
        case Program():
            own: dict[str, Any] = {"bootstraps": obj.bootstraps, "peak_bytes": obj.peak_bytes}
            own |= {"max_error": obj.max_error, "witnesses": obj.is_guarded}
            return _particulars(obj.spec) | own
        case Spec():
            takes = _TAKES.get(type(obj.legend.inputs), "arrays")
            tokens = obj.preparation and obj.preparation.tokens
            return {
                "takes": takes,
                **({"tokens": tokens} if tokens else {}),
                **({"tables": list(obj.tables)} if obj.tables else {}),
                "inputs": [list(shape) for shape in obj.argument_shapes],
                "outputs": [list(port.shape) for port in obj.outputs],
                "labels": len(obj.legend.labels),
                "ranks": obj.ranks,
                "keys": len(obj.keys),
                "key_bytes": keys.stored_bytes(obj.keys.values(), obj.params.log_n),
            }
        case EvaluationKeys():
            rotations = {} if obj.rotations is None else {"rotations": list(obj.rotations)}
            return {"keys": len(obj.keys), "ranks": obj.ranks, **rotations}
        case EncryptedBatch():
            return {"holds": "results" if obj.is_result else "inputs", "samples": len(obj)}
        case Ciphertext():
            return {
                "values": obj.size,
                "shape": list(obj.shape),
                "slots": obj.slots,
                "level": obj.level,
            }
    return {}
