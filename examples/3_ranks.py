"""Several processes as one device: torchrun --nproc-per-node 4 examples/3_ranks.py"""

import numpy as np

import fheaccel as fa

group = fa.distributed.init()
values = np.linspace(-1, 1, 8)

# Only rank 0 has the secret. The others pass None, and receive their share of the keys.
secret = fa.SecretKey(fa.Params.ckks(depth=4)) if group.rank == 0 else None
keys = secret.evaluation_keys(rotations=[1], ranks=group.size) if secret else None
ctx = fa.Context(keys, group=group, keyswitch="ring")
x = group.broadcast(secret.encrypt(values, slots=8) if secret else None).to(ctx)
y = (x * x).rotate(1).cpu()
if secret:
    assert np.allclose(secret.decrypt(y), np.roll(values**2, -1), atol=1e-4)
    print(f"limb-parallel on {group.size} ranks:", secret.decrypt(y).round(3))


def powers(x: fa.Ciphertext) -> fa.Ciphertext:
    """Each stream runs on half of the ranks."""
    square, cube = fa.streams(lambda i: x ** (i + 2), 2)
    return square + cube


program = fa.compile(powers, values, ranks=group.size)
client = fa.Client(program.spec) if group.rank == 0 else None
server = fa.Server(program, client.evaluation_keys() if client else None, group=group)
result = server(client.encrypt(values) if client else None)
if client:
    assert np.allclose(client.decrypt(result), values**2 + values**3, atol=1e-4)
    print(f"two streams on {group.size} ranks:", client.decrypt(result).round(3))
