"""A model of an H100's time for launches that the virtual GPU has counted.

docs/internals/projection.md gives the method.
"""
