"""Prints a run's tables as Markdown, and draws its chart. It needs no GPU, torch or covey."""

import argparse
import json
from pathlib import Path

from bench.harness import chart, tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of a run")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="a .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        results = json.loads(arguments.results.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.results}: {error}")
    print(tables.markdown(results))
    if arguments.chart:
        if not results["cases"]:
            parser.error("the chart shows list cases, and this run has none")
        chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
