"""A causal language model as two networks: one for a prompt, and one for each further token."""
