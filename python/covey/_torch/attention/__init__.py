"""Attention as torch operators, and behind torch's own signatures."""
