"""A program behind HTTP, and its clients."""
