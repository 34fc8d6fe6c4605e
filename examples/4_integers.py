"""Exact integers, and an encrypted choice between two results."""

import fheaccel as fa

params = fa.Params.bgv(depth=2, plain_modulus=65537)
secret = fa.SecretKey(params)
ctx = fa.Context(secret.evaluation_keys())

prices = secret.encrypt([120, 45, 300]).to(ctx)
counts = secret.encrypt([2, 10, 1]).to(ctx)
totals = prices * counts
is_member = secret.encrypt_gsw(1)
due = is_member.select(totals - [20, 50, 0], totals)

print(params)
print(secret.decrypt(due), f"with {secret.noise_budget(due)} bits of noise budget left")
assert secret.decrypt(due).tolist() == [220, 400, 300]
