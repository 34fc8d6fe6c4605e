"""Statistics of an encrypted table, computed by someone who cannot read it."""

import numpy as np

import fheaccel as fa

table = np.random.default_rng(0).normal([1.7, 0.7, 0.4], [0.1, 0.15, 0.2], size=(200, 3))

secret = fa.SecretKey(fa.Params.ckks(depth=4, max_value=512))
context = fa.Context(secret.evaluation_keys(rotations="any"))
x = secret.encrypt(table).to(context)

means = x.mean(axis=0)
variances = x.var(axis=0)
product = x[:, 0].dot(x[:, 1])

np.testing.assert_allclose(secret.decrypt(means), table.mean(axis=0), atol=1e-4)
np.testing.assert_allclose(secret.decrypt(variances), table.var(axis=0), atol=1e-4)
np.testing.assert_allclose(secret.decrypt(product), table[:, 0] @ table[:, 1], atol=1e-2)
print("means:", secret.decrypt(means).round(3), "variances:", secret.decrypt(variances).round(4))
