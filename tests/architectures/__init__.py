"""Compares every transformers architecture, built small, with its eager code."""
