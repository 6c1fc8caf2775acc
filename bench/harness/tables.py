"""Results as Markdown, padded so that it reads in a terminal too."""

from bench.harness.results import (
    ATTENTION_MEASURES,
    ATTENTION_VARIANTS,
    C_CALLS,
    CPU_MEASURES,
    CPU_VARIANTS,
    EXPERTS_VARIANTS,
    LAUNCH_BOUND_US,
    MEASURES,
    RAGGED_VARIANTS,
    RESIDENT_SOURCES,
    TRAINING_VARIANTS,
    VARIANTS,
    CaseResult,
    Entry,
    Environment,
    Results,
    Verdict,
    all_cases,
    speedup_over_best_peer,
    variants_under,
)
from bench.harness.targets import TARGETS

TRAINING_TITLES = {"train": "Forward plus backward", "tf32": "True f32 and TF32"}
MARKS = {True: " met", False: " missed", None: ""}


def _number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{_number(value)}x"


def entry_text(entry: Entry) -> str:
    return _number(entry["us"]) if "us" in entry else entry.get("absent", "-")


def _floor_cells(floor_us: float | None, covey_us: float | None) -> list[str]:
    if floor_us is None:
        return ["-", "-"]
    if floor_us < LAUNCH_BOUND_US:
        return ["launch", "-"]
    return [_number(floor_us), _ratio(covey_us / floor_us if covey_us else None)]


def _target_cells(verdict: Verdict | None) -> list[str]:
    if verdict is None:
        return ["-", "-"]
    unit = "x" if verdict["unit"] == "x" else ""
    return [
        f"{verdict['bar']:g}{unit}{MARKS[verdict.get('bar_met')]}",
        f"{verdict['goal']:g}{unit}{MARKS[verdict.get('goal_met')]}" if "goal" in verdict else "-",
    ]


def _judged(case: CaseResult, measure: str, name: str) -> str:
    """A time, and after it any bar, as in "4.20 (5 met)"."""
    text = entry_text(case["measures"].get(measure, {}).get(name, {}))
    if verdict := case["targets"].get(f"{measure} {name}"):
        text += f" ({float(_number(verdict['bar'])):g}{MARKS[verdict.get('bar_met')]})"
    return text


def _row(case: CaseResult, measure: str, variants: list[str]) -> dict[str, str]:
    entries = case["measures"][measure]
    covey_us = entries.get("covey", {}).get("us")
    torch_us = entries.get("torch", {}).get("us")
    row = {"case": case["name"], "dtype": case["dtype"]}
    row |= {VARIANTS[name]: entry_text(entries.get(name, {})) for name in variants}
    row["vs best peer"] = _ratio(speedup_over_best_peer(entries))
    if measure == "call":
        row["vs loop"] = _ratio(torch_us / covey_us if torch_us and covey_us else None)
    else:
        row["floor"], row["over floor"] = _floor_cells(case["floor_us"], covey_us)
    row["bar"], row["goal"] = _target_cells(case["targets"].get(measure))
    return row


def _sources_row(case: CaseResult) -> dict[str, str]:
    return {
        "case": case["name"],
        "list on the GPU": _judged(case, "gpu", "covey"),
        "plan on the GPU": _judged(case, "gpu", "plan"),
        "plan's goal": _target_cells(case["targets"].get("gpu plan"))[1],
        "table on the GPU": _judged(case, "gpu", "table"),
        "plan.run() on the host": _judged(case, "host", "plan"),
    }


def _host_row(case: CaseResult) -> dict[str, str]:
    families = case["measures"].get("c", {}).get("run", {}).get("families", "-")
    row = {"case": case["name"], "families": str(families)}
    row |= {title: _judged(case, "c", name) for name, title in C_CALLS.items()}
    return row | {"plan.run() from Python": _judged(case, "host", "plan")}


def _training_row(case: CaseResult, measure: str) -> dict[str, str]:
    entries, verdict = case["measures"][measure], case["targets"].get(measure)
    row = {"case": case["name"]}
    row |= {title: entry_text(entries.get(name, {})) for name, title in TRAINING_VARIANTS.items()}
    row["speed-up"] = _ratio(verdict["value"] if verdict else None)
    row["bar"] = _target_cells(verdict)[0]
    return row


def _ragged_row(case: CaseResult) -> dict[str, str]:
    entries = case["measures"]["ragged"]
    covey_us = entries.get("covey", {}).get("us")
    row = {"case": case["name"]}
    row |= {title: entry_text(entries.get(name, {})) for name, title in RAGGED_VARIANTS.items()}
    for peer in ("torch", "deepgemm"):
        peer_us = entries.get(peer, {}).get("us")
        speedup = peer_us / covey_us if peer_us and covey_us else None
        row[f"vs {RAGGED_VARIANTS[peer]}"] = _ratio(speedup)
    row["floor"], row["over floor"] = _floor_cells(case["floor_us"], covey_us)
    row["bar"], row["goal"] = _target_cells(case["targets"].get("ragged"))
    return row


def _ragged_host_row(case: CaseResult) -> dict[str, str]:
    entries = case["measures"]["ragged-host"]
    row = {"cost": "host time from Python (µs)"}
    row |= {title: entry_text(entries.get(name, {})) for name, title in RAGGED_VARIANTS.items()}
    return row | {"bar": _target_cells(case["targets"].get("ragged-host"))[0]}


def _scratch_cells(cases: list[CaseResult], measure: str, titles: dict[str, str]) -> dict[str, str]:
    """Each variant's worst case in MB, and any bar."""
    row = {}
    for name, title in titles.items():
        entries = [case["measures"][measure].get(name, {}) for case in cases]
        sizes = [entry["scratch_bytes"] for entry in entries if "scratch_bytes" in entry]
        row[title] = _number(max(sizes) / 1e6) if sizes else "-"
    verdicts = [case["targets"]["scratch"] for case in cases if "scratch" in case["targets"]]
    worst = max(verdicts, key=lambda verdict: verdict["value"], default=None)
    return row | {"bar": _target_cells(worst)[0]}


def _ragged_parts(cases: list[CaseResult]) -> list[str]:
    parts = []
    timed = [case for case in cases if "ragged" in case["measures"]]
    if rows := [_ragged_row(case) for case in timed if case["name"] in TARGETS["ragged"]]:
        parts += ["### Ragged products (µs)", _table(rows)]
    if rows := [
        _ragged_row(case)
        | {"torch's call": case["measures"]["ragged"].get("torch", {}).get("kernel", "-")}
        for case in timed
        if case["name"] not in TARGETS["ragged"]
    ]:
        parts += ["### Other ragged products (µs)", _table(rows)]
    rows = [_ragged_host_row(case) for case in cases if "ragged-host" in case["measures"]]
    if any("scratch" in case["targets"] for case in timed):
        cells = _scratch_cells(timed, "ragged", RAGGED_VARIANTS)
        rows.append({"cost": "peak extra device memory, worst case (MB)"} | cells)
    return [*parts, "### Costs of a ragged call", _table(rows)] if rows else parts


def _attention_row(case: CaseResult, measure: str) -> dict[str, str]:
    entries = case["measures"][measure]
    covey_us, torch_us = (entries.get(name, {}).get("us") for name in ("covey", "torch"))
    row = {"case": case["name"]}
    row |= {title: _judged(case, measure, name) for name, title in ATTENTION_VARIANTS.items()}
    row["vs torch"] = _ratio(torch_us / covey_us if torch_us and covey_us else None)
    row["floor"], row["over floor"] = _floor_cells(case["floor_us"], covey_us)
    row["bar"], row["goal"] = _target_cells(case["targets"].get(measure))
    if case["name"] not in TARGETS["attention"]:
        row["torch's call"] = entries.get("torch", {}).get("kernel", "-")
    return row


def _attention_parts(cases: list[CaseResult]) -> list[str]:
    rows_by_title: dict[str, list[dict[str, str]]] = {}
    scratch_rows = []
    for measure, direction in ATTENTION_MEASURES.items():
        timed = [case for case in cases if measure in case["measures"]]
        for case in timed:
            kind = "Attention" if case["name"] in TARGETS["attention"] else "Other attention"
            rows = rows_by_title.setdefault(f"### {kind}, {direction} (µs)", [])
            rows.append(_attention_row(case, measure))
        if set((cells := _scratch_cells(timed, measure, ATTENTION_VARIANTS)).values()) != {"-"}:
            scratch_rows.append({"pass": direction} | cells)
    if scratch_rows:
        rows_by_title["### Attention's peak extra device memory, worst case (MB)"] = scratch_rows
    return [part for title, rows in rows_by_title.items() for part in (title, _table(rows))]


def _experts_row(case: CaseResult) -> dict[str, str]:
    entries, verdict = case["measures"]["experts"], case["targets"].get("experts")
    row = {"case": case["name"]}
    row |= {title: entry_text(entries.get(name, {})) for name, title in EXPERTS_VARIANTS.items()}
    row["its implementation"] = entries.get("transformers", {}).get("kernel", "-")
    row["speed-up"] = _ratio(verdict["value"] if verdict else None)
    covey_us = entries.get("covey", {}).get("us")
    row["floor"], row["over floor"] = _floor_cells(case["floor_us"], covey_us)
    row["bar"], row["goal"] = _target_cells(verdict)
    return row


def _experts_memory_row(case: CaseResult) -> dict[str, str]:
    entries, verdict = case["measures"]["experts"], case["targets"]["peak"]
    row = {"case": case["name"]}
    for name, title in EXPERTS_VARIANTS.items():
        row[title] = _number(entries[name]["peak_bytes"] / 1e6)
    return row | {"covey's share": _number(verdict["value"]), "bar": _target_cells(verdict)[0]}


def _experts_parts(cases: list[CaseResult]) -> list[str]:
    parts = ["### Expert layers (µs)", _table(list(map(_experts_row, cases)))] if cases else []
    if rows := [_experts_memory_row(case) for case in cases if "peak" in case["targets"]]:
        parts += ["### Peak memory beyond weights and their gradients (MB)", _table(rows)]
    return parts


def _cpu_row(case: CaseResult, measure: str) -> dict[str, str]:
    entries = case["measures"][measure]
    threads = next((entry["threads"] for entry in entries.values() if "threads" in entry), "-")
    row = {"case": case["name"], "threads": str(threads)}
    row |= {title: entry_text(entries.get(name, {})) for name, title in CPU_VARIANTS.items()}
    over_mkl, over_best = (case["targets"].get(f"{measure} {rival}") for rival in ("mkl", "best"))
    row["vs MKL"] = _ratio(over_mkl["value"] if over_mkl else None)
    row["bar"], row["goal"] = _target_cells(over_mkl)
    row["vs best peer"] = _ratio(speedup_over_best_peer(entries))
    row["its bar"] = _target_cells(over_best)[0]
    row["covey runs"] = entries.get("covey", {}).get("kernel", "-")
    return row


def _cpu_parts(results: Results) -> list[str]:
    parts = []
    cases = results.get("cpu_cases", [])
    if cases and results["cpu_environment"] != results["environment"]:
        parts.append(f"{_described(results['cpu_environment'])}.")
    for measure, title in CPU_MEASURES.items():
        if rows := [_cpu_row(case, measure) for case in cases if measure in case["measures"]]:
            parts += [f"### CPU, {title} (µs)", _table(rows)]
    return parts


def _table(rows: list[dict[str, str]]) -> str:
    columns: list[list[str]] = []
    for title in rows[0]:
        cells = [row[title] for row in rows]
        if set(cells) == {"-"}:
            continue
        width = max(map(len, [title, *cells]))
        if columns:
            columns.append([cell.rjust(width) for cell in [title, "-" * (width - 1) + ":", *cells]])
        else:
            columns.append([cell.ljust(width) for cell in [title, "-" * width, *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _absences(results: Results) -> str:
    """One line for each variant and reason, with the cases that it applies to."""
    cases: dict[str, dict[str, None]] = {}
    list_titles = VARIANTS | C_CALLS | TRAINING_VARIANTS
    suite_titles = {
        "ragged": RAGGED_VARIANTS,
        "attention": ATTENTION_VARIANTS,
        "experts": EXPERTS_VARIANTS,
    }
    suite_titles["cpu"] = CPU_VARIANTS
    for case in all_cases(results):
        for measure, entries in case["measures"].items():
            titles = suite_titles.get(measure.partition("-")[0], list_titles)
            for variant, entry in entries.items():
                if "absent" in entry:
                    what = f"{titles[variant]} ({entry['absent']}): {entry['reason']}"
                    cases.setdefault(what, {})[case["name"]] = None
    return "\n".join(f"- {what} ({', '.join(names)})" for what, names in cases.items())


def _described(environment: Environment) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['device']}; {versions}"


def caption(results: Results) -> str:
    seed = results["method"]["seed"]
    shapes = "" if seed is None else f"; shapes redrawn with seed {seed}"
    return f"{_described(results['environment'])}{shapes}."


def markdown(results: Results) -> str:
    parts = [caption(results)]
    for measure, title in MEASURES.items():
        if variants := [v for v in variants_under(results, measure) if v not in RESIDENT_SOURCES]:
            rows = [_row(case, measure, variants) for case in results["cases"]]
            parts += [f"### {title} (µs)", _table(rows)]
    if set(RESIDENT_SOURCES) & set(variants_under(results, "gpu")):
        rows = [_sources_row(case) for case in results["cases"]]
        parts += ["### Lists, plans and device tables (µs; bars in brackets)", _table(rows)]
    for measure, title in TRAINING_TITLES.items():
        cases = [case for case in results.get("training_cases", []) if measure in case["measures"]]
        if cases:
            parts += [f"### {title} (µs)", _table([_training_row(case, measure) for case in cases])]
    if rows := [_host_row(case) for case in results.get("host_cases", [])]:
        parts += ["### Host time from C (µs; bars in brackets)", _table(rows)]
    parts += _ragged_parts(results.get("ragged_cases", []))
    parts += _attention_parts(results.get("attention_cases", []))
    parts += _experts_parts(results.get("experts_cases", []))
    parts += _cpu_parts(results)
    return "\n\n".join(filter(None, [*parts, _absences(results)]))
