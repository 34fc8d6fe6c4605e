"""A real server process and its clients."""

import json
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fheaccel as fa
from fheaccel.api import sessions
from fheaccel.api.startup import resolve_group
from fheaccel.schemes.evaluation import residency
from fheaccel.serve import protocol
from fheaccel.serve import remote as remotes
from tests.helpers.gpu import on_a_gpu
from tests.helpers.launcher import torchrun
from tests.helpers.service import Service
from tests.serve.conftest import PARAMS, X, assert_answers, function

_WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, starlette=None, uvicorn=None); "
    "from fheaccel.cli import main; main()"
)


def query(*arguments):
    command = [sys.executable, "-c", _WITHOUT_TORCH, "query", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_eight_clients_at_once_each_get_their_own_results(service):
    def use(index):
        with fa.connect(service.url, insecure=True) as remote:
            for x in X[8 * index :][:3]:
                assert_answers(remote, x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(8)))
    assert service.metric("fheaccel_sessions") >= 8
    assert service.metric("fheaccel_evaluation_seconds_count") >= 24
    assert service.ask("GET", "health").json() == {"status": "ok"}


def test_a_large_batch_goes_in_parts(service, client, monkeypatch):
    monkeypatch.setattr(protocol, "most_runs", lambda _: 2)
    remote, reports = fa.connect(service.url, client), []
    before = service.metric("fheaccel_evaluation_seconds_count")
    results = remote(client.encrypt(X[:5]), progress=lambda done, _: reports.append(done))
    np.testing.assert_allclose(client.decrypt(results), function(X[:5]), atol=1e-3)
    assert service.metric("fheaccel_evaluation_seconds_count") == before + 3
    assert reports == sorted(reports) and reports[-1] == 1


def test_keys_are_uploaded_once_and_again_only_if_they_are_lost(service, client):
    steps, before = [], {*service.store.glob("*/*")}
    fa.connect(service.url, client).close()
    remote = fa.connect(service.url, client, progress=lambda _, step: steps.append(step))
    (stored,) = {*service.store.glob("*/*")} - before
    assert not steps and stored.stat().st_mode & 0o077 == 0
    stored.write_bytes(stored.read_bytes()[:-8] + bytes(8))
    assert_answers(remote)
    sessions_before = service.metric("fheaccel_sessions")
    remote.delete_keys()
    assert not stored.exists()
    service.wait_for("fheaccel_sessions", sessions_before - 1)
    assert_answers(remote)


def test_an_upload_holds_no_second_copy_of_the_keys(tmp_path):
    def spread(x):
        return sum(x.rotate(steps) * x for steps in range(1, 49))

    params = fa.Params.ckks(3, log_n=15, insecure=True)
    fa.save(program := fa.compile(spread, np.tile(X, 8), params=params), tmp_path / "p")
    client = fa.Client(program.spec, insecure=True)
    keys = client.evaluation_keys()
    with Service(tmp_path / "p") as service:
        before = service.metric("process_resident_memory_bytes")
        tracemalloc.start()
        fa.connect(service.url, client, keys=keys)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        growth = service.metric("process_resident_memory_bytes") - before
    assert max(peak, growth) < program.key_bytes / 3


def test_a_server_that_is_killed_loses_nothing(path, program, client, monkeypatch):
    monkeypatch.setattr(remotes, "_PIECE_BYTES", 4096)
    with Service(path) as service:
        earlier, sent, kills = fa.connect(service.url, insecure=True), [], []

        def kill_halfway(done, step):
            sent.append(done * (step == "upload"))
            if sent[-1] > 0.5 and not kills:
                while not sum(f.stat().st_size for f in path.parent.glob("*/*/*.part")):
                    pass
                service.restart()
                kills.append(len(sent))

        remote = fa.connect(service.url, client, progress=kill_halfway)
        assert kills and min(sent[kills[0] :]) > 0, "it went on from where it was"
        monkeypatch.delattr(fa.Client, "evaluation_keys")
        assert_answers(earlier)

        # The restart comes between the inputs and the result.
        ask = remote._link.ask

        def ask_and_kill(method, *arguments, **options):
            answer = ask(method, *arguments, **options)
            if method == "PUT" and len(kills) == 1:
                kills.append(threading.Thread(target=service.start))
                service.stop(9)
                kills[1].start()
            return answer

        monkeypatch.setattr(remote._link, "ask", ask_and_kill)
        assert_answers(remote)
        kills[1].join()
        assert service.stop() == 0


def test_ranks_share_each_request(tmp_path):
    fa.save(fa.compile(function, X, params=PARAMS, ranks=2), path := tmp_path / "p")
    launcher = torchrun("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    with Service(path, "--timeout", 30, launcher=launcher) as service:
        first, second = (fa.connect(service.url, insecure=True) for _ in range(2))
        for remote in first, second, first:
            assert_answers(remote)
        stolen = fa.dumps(second.client.encrypt(X[0]))
        request = {"path": f"requests/{'0' * 32}", "headers": first._headers}
        service.ask("PUT", **request, content=stolen)
        while (answer := service.ask("GET", **request)).status_code == 202:
            pass
        assert "different secret keys" in answer.json()["error"]
        second.delete_keys()
        service.wait_for("fheaccel_sessions", 1)
        assert_answers(first)


def test_query_needs_no_torch_and_leaves_keys_only_with_a_secret(service, tmp_path):
    np.save(x := tmp_path / "x.npy", X[:2])
    before = service.metric("fheaccel_key_bytes")
    assert "insecure parameters" in query(service.url, x).stderr
    report = json.loads(query(service.url, x, "--insecure", "--json").stdout)
    assert len(report["results"]) == 2 and service.metric("fheaccel_key_bytes") == before
    options = "--secret", tmp_path / "my.secret", "--out", tmp_path / "y.npy", "--force"
    assert "upload" in query(service.url, x, "--insecure", *options).stderr
    assert "upload" not in query(service.url, x, *options).stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), function(X[:2]), atol=1e-3)


def take_turns(program, device, capacity):
    """Three clients, whose results have the bits that a server of their own would give."""
    server = fa.Server(program, sessions.blank_keys(program), device, threads=1)
    held = sessions.Sessions(server, resolve_group(None))
    held.capacity, graphs, loads = capacity, [server.runners[0].captured], []
    clients = [fa.Client(program.spec, insecure=True) for _ in range(3)]
    keys = [client.evaluation_keys() for client in clients]
    for i in 0, 1, 0, 2, 0, 1:
        held.enter(str(i), lambda i=i: loads.append(i) or keys[i])
        x = clients[i].encrypt(X[i])
        assert fa.dumps(server(x)) == fa.dumps(fa.Server(program, keys[i], "cpu", threads=1)(x))
        graphs.append(server.runners[0].captured)
    return loads, graphs


def test_the_keys_that_were_used_last_stay_in_memory(program):
    assert take_turns(program, "cpu", 2)[0] == [0, 1, 2, 1]


@pytest.mark.gpu
@on_a_gpu
def test_a_change_of_client_captures_no_new_graph(monkeypatch):
    program = fa.compile(function, X, params=fa.Params.ckks(3, log_n=10, insecure=True))
    first, *later = take_turns(program, "cuda", 2)[1]
    assert first and all(graphs is first for graphs in later)
    seeded = dict.fromkeys(program.keys, residency.Residence.SEEDED)
    monkeypatch.setattr(residency, "choose", lambda *_: seeded)
    assert all(take_turns(program, "cuda", 2)[1])
