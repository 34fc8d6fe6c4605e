"""Compute on an encrypted vector."""

import numpy as np

import fheaccel as fa

secret = fa.SecretKey(fa.Params.ckks(depth=2))
context = fa.Context(secret.evaluation_keys(rotations=[1]))  # Holds no secret.

values = np.array([1.0, 2.0, 3.0])
x = secret.encrypt(values).to(context)
y = (x * x + 0.5 * x - [1, 1, 1]).rotate(1)

print(y, secret.decrypt(y))
np.testing.assert_allclose(secret.decrypt(y), [4, 9.5, 0], atol=1e-5)
