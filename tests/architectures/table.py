"""Writes the manual's page of models."""

import textwrap
from collections import Counter, defaultdict

import transformers

from .compare import AS_DEFAULT, ERROR, MATCHES, NOT_BUILT, OWN_ATTENTION, REFUSED, WRONG, Verdict

INTRODUCTION = """\
# Models

This is what `attn_implementation="covey"` does in each architecture of transformers {version}.
`python -m tests.architectures --page docs/models.md` wrote it, on the {device};
[covey in transformers](transformers.md#checking-a-model) describes the comparison.
A few architectures can be built only where SciPy or timm is installed.
"""
MEANINGS = {
    MATCHES: "It calls covey, and agrees with its eager code.",
    AS_DEFAULT: "Its eager code disagrees with its default, `sdpa`, and covey follows `sdpa`.",
    REFUSED: "It raises `NotImplementedError`, for the reason below.",
    WRONG: "It differs from its eager code.",
    ERROR: "It ends in some other error.",
    OWN_ATTENTION: "It runs as it does without covey, and never calls the interface.",
    NOT_BUILT: "The script found no small config and inputs on which to judge it.",
}


def summary(verdicts: dict[str, Verdict]) -> str:
    counts = Counter(verdict.status for verdict in verdicts.values())
    rows = [f"| {status} | {counts[status]} | {text} |" for status, text in MEANINGS.items()]
    return "\n".join(["| Result | Architectures | Meaning |", "|---|--:|---|", *rows])


def page(verdicts: dict[str, Verdict], device: str) -> str:
    groups: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, verdict in sorted(verdicts.items()):
        groups[verdict.status][verdict.inputs, verdict.detail].append(f"`{name}`")
    where = "CPU" if device == "cpu" else "GPU"
    parts = [INTRODUCTION.format(version=transformers.__version__, device=where) + "\n"]
    parts.append(summary(verdicts) + "\n")
    for status in (status for status in MEANINGS if status in groups):
        parts.append(f"\n## {status.capitalize()}\n\n")
        if status in (OWN_ATTENTION, NOT_BUILT):
            names = [f"`{name}`" for name in sorted(verdicts) if verdicts[name].status == status]
            parts.append(textwrap.fill(", ".join(names), 110, break_on_hyphens=False) + "\n")
            continue
        heading = "Checks" if status in (MATCHES, AS_DEFAULT) else "Reason"
        parts.append(f"| Inputs | {heading} | Architectures |\n|---|---|---|\n")
        for (inputs, detail), names in sorted(groups[status].items()):
            parts.append(f"| {inputs} | {detail} | {', '.join(names)} |\n")
    return "".join(parts)
