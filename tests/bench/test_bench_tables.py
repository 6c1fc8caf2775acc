"""Tables and the chart, from invented results with both measures."""

from bench import chart, tables, targets


def results():
    refused = {"absent": "refused", "reason": "no f64 kernel"}
    case = {
        "name": "f64-512",
        "dtype": "f64",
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
        ["100", "2000", "250", "2.50x", "20.0x", "13x met", "25x missed"],
        ["40.0", "20.0", "refused", "0.50x", "10.0", "4.00x", "34 missed", "22 missed"],
    ]
    assert text.endswith("- CUTLASS Hopper (refused): no f64 kernel (f64-512)")


def test_chart_shows_both_measures_and_only_timed_variants(tmp_path):
    chart.draw(results(), tmp_path / "chart.svg")
    svg = (tmp_path / "chart.svg").read_text()
    for text in ["Time per call from Python", "Time on the GPU", "2.50x", "0.50x", "floor"]:
        assert text in svg
    assert "CUTLASS Hopper" not in svg
