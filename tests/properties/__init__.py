"""Seeded random programs and modules, for test_properties.py."""
