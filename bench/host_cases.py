"""Lists that show how a call's host time grows with their length and their kernel families."""

from bench.list_cases import ListCase

SMALL_COUNTS = (8, 64, 256, 4096, 100_000)


def derive(listed: dict[str, ListCase]) -> dict[str, ListCase]:
    """They take their shapes from the listed cases, and so follow a redraw."""
    swarm, aligned, odd = (listed[name].sizes for name in ("swarm-4096", "pow2-20", "odd-64"))
    sizes = {f"host-{n}": [swarm[i % len(swarm)] for i in range(n)] for n in SMALL_COUNTS}
    sizes["host-pow2-20"] = aligned
    # The C program lays matrices end to end, so the odd ones go last to leave the rest aligned.
    sizes["host-mixed-32"] = aligned + odd[:12]
    return {name: ListCase(name, "f16", shapes, only="host") for name, shapes in sizes.items()}
