"""From a PyTorch module or a NumPy function, and sample inputs, to a ciphertext graph.

The `importer` turns a module into the tensor `ir`, and `arrays` does so for a function. `fusion`
merges the linear layers, `calibration` measures their ranges, and `lower` places tensors in slots
and writes the graph.
"""
