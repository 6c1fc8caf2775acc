"""Runs, times, judges and reports cases. It imports no suite and no peer."""
