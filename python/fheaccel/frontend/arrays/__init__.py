"""NumPy's interface on encrypted values, and its importer to the tensor IR."""
