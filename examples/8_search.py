"""A private search: the server scores its embeddings against a query that it cannot read."""

import numpy as np

import fheaccel as fa

random = np.random.default_rng(0)
embeddings = random.normal(size=(1000, 64))
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)

program = fa.compile(lambda query: query @ embeddings.T, embeddings)
client = fa.Client(program.spec)
server = fa.Server(program, client.evaluation_keys())

query = embeddings[123] + random.normal(scale=0.05, size=64)
scores = client.decrypt(server(client.encrypt(query)))

assert scores.argmax() == 123
print("nearest:", np.argsort(-scores)[:3], "with cosines", np.sort(scores)[::-1][:3].round(3))
