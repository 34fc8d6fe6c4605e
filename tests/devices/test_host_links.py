"""Limbs arrive whole through shared memory, and through Gloo where a rank cannot share."""

import os

import numpy as np
import pytest

from tests.helpers.launcher import run_ranks

WORDS = 1, 1 << 18, 5_000_003  # The last is larger than a ring of slots.


def message(source, target, words):
    return np.random.default_rng([source, target, words]).integers(1 << 32, size=words, dtype="u4")


def swap(group, loner):
    if group.rank == loner:
        del os.memfd_create
    link, own, others = group.peers.host_link(), group.rank, group.peers.others
    received = [[(peer, np.zeros(words, "u4")) for peer in others] for words in WORDS]
    waits = [
        link.start([(peer, message(own, peer, words)) for peer in others], receives)
        for words, receives in zip(WORDS, received, strict=True)
    ]
    for wait in reversed(waits):
        wait()
    for receives in received:
        assert all(np.array_equal(x, message(peer, own, len(x))) for peer, x in receives)
    group.peers.gather("swap", None)
    return type(link).__name__


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux shares memory")
@pytest.mark.parametrize("loner, link", [(None, "SharedMemory"), (0, "Gloo"), (2, "Gloo")])
def test_all_the_ranks_take_one_link_and_every_message_arrives(loner, link):
    assert run_ranks(3, swap, loner) == [link] * 3
