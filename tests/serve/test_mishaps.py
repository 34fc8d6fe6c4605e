"""Slow links and a strained system lose nobody's work."""

import errno
import os
from types import SimpleNamespace

import pytest

import fheaccel as fa
from fheaccel.formats import container
from fheaccel.serve import jobs, protocol
from fheaccel.serve import remote as remotes
from fheaccel.serve.store import KeyStore
from fheaccel.support.errors import ServiceError
from tests.serve.conftest import assert_answers

NAME = "a" * 64


def test_keys_that_cannot_be_read_just_now_are_kept(program, client, tmp_path, monkeypatch):
    store, data = KeyStore(tmp_path, program, 1 << 30, 0), fa.dumps(client.evaluation_keys())
    offer = protocol.Offer("0" * 32, len(data))

    def upload():
        offset = store.reserve(NAME, offer).offset
        with store.appending(NAME, offset) as (part, file, _):
            file.write(data[offset:])
            store.finish(NAME, part, file)

    def no_descriptors(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with monkeypatch.context() as strained:
        strained.setattr(container.Reader, "_open", no_descriptors)
        with pytest.raises(ServiceError, match="has kept them"):
            upload()
    assert store.reserve(NAME, offer).offset == len(data)
    upload()
    monkeypatch.setattr(container.Reader, "_open", no_descriptors)
    assert store.after_failure(NAME).status == 500 and store.has(NAME)


def test_a_request_is_forsaken_only_after_it_has_arrived(monkeypatch):
    monkeypatch.setattr(jobs, "_FORSAKEN_SECONDS", -1)
    queue = jobs.Jobs(4)
    job = queue.admit(NAME, "slow")
    assert queue.find(NAME, "slow") in queue
    queue.submit(job, object())
    assert job not in queue


def test_an_upload_that_makes_headway_outlasts_its_patience(service, client, monkeypatch):
    breaks = []
    clock = SimpleNamespace(monotonic=lambda: 100 * len(breaks), sleep=remotes.time.sleep)
    monkeypatch.setattr(remotes, "time", clock)
    monkeypatch.setattr(remotes, "_PIECE_BYTES", 1 << 12)

    def progress(fraction, step):
        if step == "upload" and len(breaks) < 4 and fraction > (len(breaks) + 1) / 5:
            breaks.append(fraction)
            raise ServiceError("the link broke", None)

    assert_answers(fa.connect(service.url, client, progress=progress))
    assert len(breaks) == 4
