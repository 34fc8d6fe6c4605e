"""A model behind `fheaccel serve`, and a client that knows only its URL."""

import subprocess
import sys
import tempfile

import numpy as np
import torch
from torch import nn

import fheaccel as fa

model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 3))
x = torch.rand(2, 8)

with tempfile.TemporaryDirectory() as folder:
    fa.save(fa.compile(model, torch.rand(64, 8)), path := f"{folder}/model.program")
    command = [sys.executable, "-m", "fheaccel", "serve", path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]  # It says where it listens.
            with fa.connect(url) as remote:
                client = remote.client
                logits = client.decrypt(remote(client.encrypt(x)))
        finally:
            server.terminate()

np.testing.assert_allclose(logits, model(x).detach(), atol=1e-3)
print("largest error:", np.abs(logits - model(x).detach().numpy()).max())
