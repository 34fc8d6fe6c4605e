"""What each version of the file format may hold, and the way from each version to the next.

These name nothing of the library's, so its classes are free to change.
docs/internals/files.md explains them.
"""
