"""Tables and the chart, from invented results with both measures."""

from bench.harness import chart, tables, targets


def results():
    refused = {"absent": "refused", "reason": "no f64 kernel"}
    case = {
        "name": "f64-512",
        "dtype": "f64",
        "problems": 512,
        "floor_us": 10.0,
        "measures": {
            "call": {"covey": {"us": 100}, "torch": {"us": 2000}, "ampere": {"us": 250}},
            "gpu": {"covey": {"us": 40}, "cublas": {"us": 20}, "hopper": refused},
        },
    }
    case["targets"] = targets.judge(case, "H100", redrawn=False)
    environment = {"device": "H100", "versions": {"torch": "2"}}
    return {"environment": environment, "method": {"seed": None}, "cases": [case]}


def test_tables_give_times_ratios_floor_and_verdicts():
    text = tables.markdown(results())
    rows = [line.split("|")[3:-1] for line in text.splitlines() if line.startswith("| f64-512")]
    assert [[cell.strip() for cell in row] for row in rows] == [
        ["100", "2000", "250", "2.50x", "20.0x", "9x met", "20x met"],
        ["40.0", "20.0", "refused", "0.50x", "10.0", "4.00x", "28 missed", "20 missed"],
    ]
    assert text.endswith("- CUTLASS Hopper (refused): no f64 kernel (f64-512)")


def test_chart_shows_both_measures_and_only_timed_variants(tmp_path):
    chart.draw(results(), tmp_path / "chart.svg")
    svg = (tmp_path / "chart.svg").read_text()
    for text in ["Time per call from Python", "Time on the GPU", "2.50x", "0.50x", "floor"]:
        assert text in svg
    assert "CUTLASS Hopper" not in svg


def test_sources_have_tables_of_their_own_and_are_no_peers():
    run = results()
    case = run["cases"][0]
    case["measures"]["gpu"] |= {"plan": {"us": 16}, "table": {"us": 26}}
    case["measures"]["call"] |= {"shared": {"us": 50}}
    case["measures"]["host"] = {"plan": {"us": 6, "families": 1}}
    from_c = {
        "list": {"us": 7, "families": 1},
        "rebind": {"absent": "failed", "reason": "no memory"},
        "run": {"us": 9, "families": 2},
        "launch": {"us": 4},
    }
    run["host_cases"] = [{"name": "host-8", "problems": 8, "measures": {"c": from_c}}]
    for each in case, *run["host_cases"]:
        each["targets"] = targets.judge(each, "H100", redrawn=False)

    text = " ".join(tables.markdown(run).split())
    assert "| 100 | 50.0 | 2000 | 250 | 2.50x |" in text
    assert "| 40.0 | 20.0 | refused | 0.50x |" in text
    assert (
        "| f64-512 | 40.0 | 16.0 (28 met) | 20 met | 26.0 (25 missed) | 6.00 (62.2 met) |" in text
    )
    assert "| host-8 | 2 | 7.00 (6.48 missed) | failed | 9.00 (9.5 met) | 4.00 |" in text
    assert text.endswith("- rebind (failed): no memory (host-8)")
