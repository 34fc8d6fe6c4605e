"""What a service and its clients agree on. docs/internals/protocol.md describes the requests."""

from __future__ import annotations

import ipaddress
import re
from pathlib import Path
from typing import Annotated

import msgspec

from fheaccel.api.spec import Spec
from fheaccel.support.errors import InputError

CLIENT, OFFSET, PROGRAM = "Fheaccel-Client", "Upload-Offset", "Fheaccel-Program"
BYTES = "application/octet-stream"
HEADER_BYTES = 4 << 20  # Of a file of keys or of one request's ciphertexts, at the most.

_REQUEST_BYTES = 128 << 20
_TOKEN = re.compile(r"[!-~]{16,512}")
_TOKEN_FILE_CHARACTERS = 1 << 20


class Offer(msgspec.Struct):
    """Keys that a client wants to upload."""

    fingerprint: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    size: Annotated[int, msgspec.Meta(gt=0)]


class Upload(msgspec.Struct):
    is_complete: bool
    offset: int = 0


class Status(msgspec.Struct):
    """Of a request that has no result yet."""

    fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]
    step: str


class Refusal(msgspec.Struct):
    error: str


def result_bytes(spec: Spec) -> int:
    """The most for one run."""
    params, count = spec.params, (sum(len(port.nodes) for port in spec.outputs) + 1) * spec.copies
    return count * 2 * len(params.chain.basis(params.levels[0].bits)) * 4 << params.log_n


def most_runs(spec: Spec) -> int:
    """In one request. A client splits a larger batch, and others get their turns between."""
    ciphertexts = sum(map(len, spec.input_levels))
    return max(1, min(_REQUEST_BYTES // spec.run_bytes, 1024 // ciphertexts))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_token(token: object, what: str) -> str:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token.strip())):
        raise InputError(
            f"{what} is not a token of 16 to 512 ASCII characters without spaces; make one with "
            '`python -c "import secrets; print(secrets.token_hex())"`'
        )
    return token.strip()


def read_tokens(path: Path) -> list[str]:
    """One to a line."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = file.read(_TOKEN_FILE_CHARACTERS).splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as that") from None
    numbered = [(n, line) for n, line in enumerate(lines, 1) if line.strip()] or [(1, "")]
    return [check_token(line, f"line {n} of {path}") for n, line in numbered]
