"""Encoders, and evaluators with explicit levels."""
