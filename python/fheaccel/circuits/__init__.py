"""Circuits, each written once against the evaluator."""
