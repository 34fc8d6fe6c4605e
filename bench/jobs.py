"""What the GPU's benchmarks run: at its real size, or `small`, to try a benchmark itself."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import fheaccel as fa
from fheaccel.cli.resnet import compile_resnet20
from fheaccel.support.arrays import Array


def levelled(small: bool) -> fa.Params:
    return fa.Params.ckks(3, log_n=10, insecure=True) if small else fa.Params.ckks(24)


def bootstrapped(small: bool) -> fa.Params:
    if small:
        return fa.Params.ckks(2, log_n=10, bootstrap=True, insecure=True)
    return fa.Params.ckks(14, bootstrap=True)


def slots(params: fa.Params) -> Array:
    return np.random.default_rng(0).uniform(-0.7, 0.7, 2 * params.slots).view(complex)


def exhausted(x: fa.Ciphertext) -> fa.Ciphertext:
    while x.level > 0:
        x = x * np.ones(len(x))
    return x


def words(result: fa.Ciphertext | fa.EncryptedBatch) -> list[Array]:
    if isinstance(result, fa.Ciphertext):
        values = [result.cpu().value]
    else:
        values = [x for sample in result.samples for port in sample for x in port]
    return [half.residues() for x in values for half in x.data]


def resnet20(small: bool, batch: int = 1, ranks: int = 1) -> fa.Program:
    """As `fheaccel run` compiles it."""
    if not small:
        return compile_resnet20(None, None, None, batch=batch, ranks=ranks)[1]
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.AdaptiveAvgPool2d(1))
    calibration = torch.from_numpy(images(8, small))
    return fa.compile(model, calibration, batch=batch, ranks=ranks, params=levelled(small))


def images(count: int, small: bool) -> Array:
    from fheaccel.models import images, resnet

    normalised = resnet.normalise(images.calibration_images()[:count])
    return normalised[..., :4, :4].copy() if small else normalised


def bert_base(small: bool) -> tuple[fa.Program, dict[str, Array]]:
    """And an input of 128 tokens. Random weights take the same time, and no download."""
    import torch
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    toy: dict[str, Any] = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = BertConfig(**(toy if small else {}))
    model = BertModel(config, add_pooling_layer=False).train(False)
    tokens = torch.randint(config.vocab_size, (8, 4 if small else 128))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    toy = {"log_n": 10, "max_value": 2**14, "bootstrap": True, "insecure": True}
    params = fa.Params.ckks(14, **toy) if small else None
    return fa.compile(model, batch, params=params), {k: v[:1].numpy() for k, v in batch.items()}


def on_ranks(count: int) -> list[str]:
    """What takes the place of `python`."""
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    return [sys.executable, *(*torchrun, f"--nproc-per-node={count}") * (count > 1)]
