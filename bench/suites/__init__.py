"""A module for each kind of case: its shapes, operands, check and variants."""
