"""The ciphertext graph, its passes and its executor."""
