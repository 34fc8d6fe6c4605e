"""What all the schemes compute with: the evaluator, on ciphertexts, as a trace or only recorded."""
