"""Workloads and their assets. Only what `images` and `resnet` list in `__all__` is public.

Nothing is imported here, so that `images` works without torch.
"""
