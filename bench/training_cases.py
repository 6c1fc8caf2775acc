"""Lists that are timed as training uses them: with a backward pass, or with TF32."""

from bench.list_cases import ListCase

TF32_CASE = "tf32-3"


def derive(listed: dict[str, ListCase]) -> dict[str, ListCase]:
    """They take their shapes from the listed cases, and so follow a redraw."""
    cases = [
        ListCase(f"train-{name}", listed[name].dtype, listed[name].sizes, only="train")
        for name in ("small-256", "f32-128")
    ]
    cases.append(ListCase(TF32_CASE, "f32", listed["large-8"].sizes[:3], only="tf32"))
    return {case.name: case for case in cases}
