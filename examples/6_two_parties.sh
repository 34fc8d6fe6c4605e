#!/usr/bin/env bash
# A model of one's own, run by a server for a client. They share only what is copied between them.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/server" "$work/client"

cd "$work/server"
python - <<'PYTHON'
import numpy as np, torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 3)).eval()
typical = torch.rand(64, 8)
torch.export.save(torch.export.export(model, (typical[:1],)), "model.pt2")
np.save("typical.npy", typical)
np.save("../client/data.npy", typical[:2])
np.save("../client/expected.npy", model(typical[:2]).detach())
PYTHON
fheaccel compile model.pt2 --calibration typical.npy
cp model.spec ../client

cd "$work/client"
fheaccel keygen model.spec
fheaccel encrypt model.secret data.npy
cp model.keys model.input ../server

cd "$work/server"
fheaccel eval model.program model.keys model.input
cp model.result ../client

cd "$work/client"
fheaccel decrypt model.secret model.result --out answer.npy
python -c "import numpy as np; assert np.allclose(np.load('answer.npy'), np.load('expected.npy'), atol=1e-3)"
