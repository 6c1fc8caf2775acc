"""The peers that need compiled code or a C interface."""
