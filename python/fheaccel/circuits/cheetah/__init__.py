"""Cheetah's linear layers: each under BFV parameters of its own (docs/reference/workloads.md)."""
