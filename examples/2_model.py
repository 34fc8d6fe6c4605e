"""Run a PyTorch module encrypted, with only files between the client and the server."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fheaccel as fa

model = nn.Sequential(nn.Conv2d(1, 4, 3, stride=2), nn.SiLU(), nn.Flatten(), nn.Linear(36, 10))
program = fa.compile(model, torch.rand(64, 1, 8, 8))
print(program)

x = torch.rand(2, 1, 8, 8)
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    fa.save(program.spec, folder / "spec")

    client = fa.Client(fa.load(folder / "spec"))
    fa.save(client.evaluation_keys(), folder / "keys")
    fa.save(client.encrypt(x), folder / "inputs")

    server = fa.Server(program, fa.load(folder / "keys"))
    fa.save(server(fa.load(folder / "inputs")), folder / "results")

    logits = client.decrypt(fa.load(folder / "results"))

np.testing.assert_allclose(logits, model(x).detach(), atol=1e-3)
print("largest error:", np.abs(logits - model(x).detach().numpy()).max())
