"""Workloads and their assets. Nothing is imported here, so that `images` works without torch."""
