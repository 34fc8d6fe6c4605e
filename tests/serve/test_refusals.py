"""Bad requests and unsafe options get a status and a cause, and disturb nobody else."""

import http.server
import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import pytest

import fheaccel as fa
from fheaccel.serve import protocol
from fheaccel.serve.listener import Address, Listener
from tests.helpers.service import Service
from tests.serve.conftest import PARAMS, X, assert_answers

TOKEN = "a-token-for-these-tests"


def refused(answer, status, words):
    assert answer.status_code == status and words in answer.json()["error"], answer.text
    assert os.sep + "tmp" not in answer.text


def stranger():
    return {protocol.CLIENT: secrets.token_hex(16)}


def upload(service, data, headers):
    offer = {"fingerprint": "0" * 32, "size": len(data)}
    service.ask("POST", "keys", headers=headers, json=offer).raise_for_status()
    return service.ask("PATCH", "keys", headers=headers | {protocol.OFFSET: "0"}, content=data)


@contextmanager
def unfinished(service, method, path, headers):
    """A request whose body stops after its first bytes."""
    lines = [f"{method} /{path} HTTP/1.1", "Host: localhost", "Content-Length: 1000"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    with socket.create_connection(("127.0.0.1", service.port), timeout=60) as connection:
        connection.sendall("\r\n".join([*lines, "", "begun"]).encode())
        yield connection


def test_bad_keys_are_refused_and_not_kept(service, client):
    other = fa.compile(lambda x: x * x, X, params=PARAMS)
    keys, before = fa.dumps(client.evaluation_keys()), service.metric("fheaccel_key_bytes")
    for data, words in {
        keys[:-100]: "cut short",
        keys[:-4] + bytes(4): "checksum",
        b"not keys at all": "not an fheaccel file",
        fa.dumps(client): "does not hold evaluation keys",
        fa.dumps(fa.Client(other.spec, insecure=True).evaluation_keys()): "the keys lack",
    }.items():
        refused(upload(service, data, stranger()), 422, words)
    offer = {"fingerprint": "0" * 32, "size": 10**12}
    refused(service.ask("POST", "keys", headers=stranger(), json=offer), 413, "the keys take")
    offer = {"fingerprint": "../escape", "size": 1}
    refused(service.ask("POST", "keys", headers=stranger(), json=offer), 400, "fingerprint")
    assert service.metric("fheaccel_key_bytes") == before
    with pytest.raises(fa.FheError, match="for another program"):
        fa.connect(service.url, fa.Client(other.spec, insecure=True))


def test_bad_inputs_are_refused(service, client):
    remote = fa.connect(service.url, client)
    other = fa.Client(fa.compile(lambda x: x * x, X, params=PARAMS).spec, insecure=True)
    good, most = fa.dumps(client.encrypt(X[0])), protocol.most_runs(client.spec)
    request = {"path": f"requests/{'1' * 32}", "headers": remote._headers}
    for data, words in {
        good[:-9]: "cut short",
        b"": "empty",
        fa.dumps(client.spec): "does not hold encrypted inputs",
        fa.dumps(other.encrypt(X[0])): "another program",
        fa.dumps(remote(fa.loads(good))): "holds the program's results",
    }.items():
        refused(service.ask("PUT", **request, content=data), 422, words)
    endless = (bytes(client.spec.run_bytes) for _ in range(most + 100))
    refused(service.ask("PUT", **request, content=endless), 413, "longer than")
    refused(service.ask("GET", **request), 404, "no request of that name")
    refused(service.ask("PUT", "requests/x", headers=remote._headers), 400, "name")
    refused(service.ask("GET", "keys"), 400, protocol.CLIENT)
    refused(service.ask("GET", "nowhere"), 404, "check the URL")
    assert_answers(remote)


def test_a_client_cannot_touch_anothers_keys_or_results(service, client):
    remote, path = fa.connect(service.url, client), f"requests/{'2' * 32}"
    inputs = fa.dumps(client.encrypt(X[0]))
    service.ask("PUT", path, headers=remote._headers, content=inputs).raise_for_status()
    known = [client.key.secret_id, *(each.stem for each in service.store.glob("*/*"))]
    for headers in ({protocol.CLIENT: name} for name in known):
        refused(service.ask("GET", path, headers=headers), 404, "no request")
        refused(service.ask("PUT", path, headers=headers, content=inputs), 428, "no keys")
        service.ask("DELETE", path, headers=headers)
        service.ask("DELETE", "keys", headers=headers)
    assert service.ask("GET", path, headers=remote._headers).is_success
    assert service.ask("GET", "keys", headers=remote._headers).json()["is_complete"]


def test_a_stalled_upload_times_out_and_can_go_on(service, client):
    headers, offer = stranger(), {"fingerprint": "0" * 32, "size": 1000}
    service.ask("POST", "keys", headers=headers, json=offer)
    with unfinished(service, "PATCH", "keys", headers | {protocol.OFFSET: 0}) as connection:
        assert_answers(fa.connect(service.url, client))
        assert connection.recv(1000).startswith(b"HTTP/1.1 408")
    assert service.ask("POST", "keys", headers=headers, json=offer).json()["offset"] == 5
    again = service.ask("PATCH", "keys", headers=headers | {protocol.OFFSET: "0"}, content=b"x")
    refused(again, 409, "stands at byte 5")


def test_a_full_queue_and_a_full_disk(path, program):
    disk = f"{2.5 * program.key_bytes}B"
    with Service(path, "--queue", 2, "--disk", disk) as service, ExitStack() as stack:
        first, second = (fa.connect(service.url, insecure=True) for _ in range(2))
        with pytest.raises(fa.FheError, match="no room") as full:
            fa.connect(service.url, insecure=True)
        assert full.value.status == 507
        for count, (remote, status) in enumerate([(first, 429), (second, 503)], 1):
            stack.enter_context(unfinished(service, "PUT", f"requests/{'3' * 32}", remote._headers))
            service.wait_for("fheaccel_queue", count)
            with pytest.raises(fa.FheError, match="queue") as full:
                assert_answers(remote)
            assert full.value.status == status
        stack.close()
        service.wait_for("fheaccel_queue", 0)
        assert_answers(first)
        oldest, newest = sorted(path.parent.glob("*/*/*.keys"), key=os.path.getmtime)
        os.utime(oldest, (0, 0))
        assert_answers(fa.connect(service.url, insecure=True))
        assert newest.exists() and not oldest.exists()


def test_tokens_and_tls(path, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"\ufeff{'b' * 20}\r\n\r\n {TOKEN} \r\n")
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    options = "--token-file", tokens, "--tls-cert", certificate, "--tls-key", key
    with Service(path, *options) as service:
        for token in None, "c" * 20:
            with pytest.raises(fa.FheError, match="token is missing or wrong") as wrong:
                fa.connect(service.url, token=token, authority=certificate)
            assert wrong.value.status == 401
        with pytest.raises(fa.FheError, match="CERTIFICATE"):
            fa.connect(service.url, token=TOKEN)
        assert_answers(fa.connect(service.url, token=TOKEN, authority=certificate, insecure=True))


def test_without_a_token_only_this_machine_is_answered(service):
    for headers in {"Host": "rebound.invalid"}, {"X-Forwarded-For": "192.0.2.1"}:
        refused(service.ask("GET", "spec", headers=headers), 403, "--token-file")


@pytest.mark.parametrize(
    ("address", "has_token", "words"),
    [
        (Address("0.0.0.0", 0), False, "--token-file"),
        (Address("", 0), False, "--token-file"),
        (Address("127.0.0.1", 0, is_behind_proxy=True), False, "--token-file"),
        (Address("::", 0), True, "in the clear"),
        (Address("127.0.0.1", 0, certificate=__file__), True, "PEM"),
    ],
)
def test_an_unsafe_address_is_refused_before_it_is_bound(address, has_token, words, monkeypatch):
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(fa.FheError, match=words):
        Listener(address, has_token)


def test_bad_options_are_named(path, service, tmp_path):
    (tmp_path / "short").write_text("secret\n")
    for options, words in {
        ("--token-file", tmp_path / "short"): "line 1 of",
        ("--port", service.port): "another --host or --port",
        ("--port", 0, "--disk", "1kB"): "raise --disk",
    }.items():
        command = [sys.executable, "-m", "fheaccel", "serve", path, *map(str, options)]
        assert words in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_client_trusts_nothing_that_a_server_sends(client, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        for body, words in {  # noqa: B007
            fa.dumps(client.spec): "insecure parameters",
            fa.dumps(client): "not from `fheaccel serve`",
            b"<html>": "not from `fheaccel serve`",
        }.items():
            with pytest.raises(fa.FheError, match=words):
                fa.connect(f"127.0.0.1:{mock.server_port}")
        mock.shutdown()
    monkeypatch.delattr(socket, "create_connection")
    for url, words in {"http://example.invalid": "https://", "ftp://localhost": "URL"}.items():
        with pytest.raises(fa.FheError, match=words):
            fa.connect(url, client, token=TOKEN)
