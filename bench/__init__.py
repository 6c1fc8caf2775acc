"""covey's benchmark. docs/benchmarks.md describes the commands and the method."""
