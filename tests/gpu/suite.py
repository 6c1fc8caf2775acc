"""Runs every GPU test of a built tree, wherever that tree now lies. A skip is a failure."""

import itertools
import re
import sys
import tempfile
from pathlib import Path

import ptx
from jobs import (
    ONLY_GENERAL,
    RANDOM_TESTERS,
    Job,
    Result,
    Runner,
    new_parser,
    random_parts,
    random_tester,
)

TESTS = Path(__file__).resolve().parents[1]
MODES = ("native", "general", "ptx")
PYTEST_PARTS = 7
NO_TEST_SELECTED = 5  # pytest's exit code.


def pytest_parts() -> dict[str, list[Path]]:
    """Files that compile C++, those that import transformers, and the tools' tests keep together.

    The package's other files are dealt out from the longest down, which evens out the parts.
    """
    parts: dict[str, list[Path]] = {}
    numbers = itertools.cycle(range(PYTEST_PARTS))
    for path in sorted(TESTS.rglob("test_*.py"), key=lambda path: (-path.stat().st_size, path)):
        folder = path.relative_to(TESTS).parts[0]
        if folder != "python":
            part = "install" if folder == "install" else "tools"
        elif path.parent.name == "hf" or path.stem in (
            "test_embed_sentences",
            "test_quantize_gpt2",
        ):
            part = "transformers"
        else:
            part = str(next(numbers))
        parts.setdefault(part, []).append(path)
    return {part: sorted(paths) for part, paths in parts.items()}


class Mode:
    def __init__(self, name: str, build: Path, environment: dict[str, str]) -> None:
        self.name, self.build = name, build
        self.environment = environment | {
            "COVEY_BUILD_DIR": str(build),
            "PYTHONPATH": str(build / "python"),
            "PYTHONUNBUFFERED": "1",
        }

    def job(self, name: str, *command: str | Path) -> Job:
        return Job(f"{self.name}-{name}", command, self.environment)

    def c_test(self, name: str) -> Job:
        return self.job(name, self.build / "tests" / f"test_{name}", "--backend", "cuda")

    def example(self, name: str) -> Job:
        return self.job(name, self.build / "examples" / name)

    def pytest(self, name: str, marks: str, files: list[Path]) -> Job:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
        return self.job(f"pytest-{name}", sys.executable, "-m", "pytest", *options, *files)

    def slow_jobs(self) -> list[Job]:
        parts = pytest_parts().items()
        return [self.pytest(name, "gpu and not alone", files) for name, files in parts]

    def other_jobs(self) -> list[Job]:
        jobs = [
            self.job(f"{tester}-{dtype}", *random_tester(self.build, tester, dtype))
            for tester, dtype in random_parts()
        ]
        names = (self.build / "tests" / "cuda_tests.txt").read_text().split()
        jobs += [self.c_test(name) for name in names if name not in RANDOM_TESTERS]
        return [*jobs, self.c_test("every_kernel"), self.example("device_table")]

    def memory_watchers(self) -> Job:
        files = [path for path in TESTS.rglob("test_*.py") if "mark.alone" in path.read_text()]
        return self.pytest("alone", "gpu and alone", files)


def has_passed(result: Result) -> bool:
    if "-pytest-" in result.name:
        if re.search(r"^SKIPPED ", result.output, re.MULTILINE):
            result.output += "FAIL a test was skipped\n"
            return False
        return result.code in (0, NO_TEST_SELECTED)
    if not result.name.startswith("native") and re.search(
        "wide_128|staged_128|hopper_", result.output
    ):
        result.output += "FAIL the context has Hopper's kernels\n"
        return False
    return result.code == 0


def run_modes(runner: Runner, build: Path, names: list[str], scratch: Path) -> list[Result]:
    results: list[Result] = []

    def record(result: Result) -> bool:
        results.append(result)
        if not (passed := has_passed(result)):
            result.show_failure()
        return passed

    cache = {"CUDA_CACHE_PATH": str(build / "ptx-cache"), "CUDA_CACHE_DISABLE": "0"}
    compilers = []
    if "ptx" in names:
        compilers = runner.start(
            Job(f"ptx-compile-{path.stem}", [sys.executable, ptx.__file__, path], cache)
            for path in ptx.copy_tree(build, scratch / "build")
        )
    choices = [Mode("native", build, {}), Mode("general", build, ONLY_GENERAL)]
    modes = [mode for mode in choices if mode.name in names]
    pending = runner.start(job for mode in modes for job in mode.slow_jobs())
    pending += runner.start(
        job for mode in modes for job in [*mode.other_jobs(), mode.example("demo")]
    )
    if compilers:
        mode = Mode("ptx", scratch / "build", cache)
        compiled = [record(compiler.get()) for compiler in compilers]
        # Whatever the cache lacks is then compiled once, not by every test.
        if all(compiled) and record(runner.run(mode.example("demo"))):
            modes.append(mode)
            pending += runner.start(mode.slow_jobs() + mode.other_jobs())
    for each in pending:
        record(each.get())

    for mode in modes:  # These watch the whole GPU's free memory, so they run one at a time.
        record(runner.run(mode.memory_watchers()))
        record(runner.run(mode.c_test("endurance")))
    return results


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["native"])
    options = parser.parse_args()
    runner = Runner(options)
    with tempfile.TemporaryDirectory() as scratch:
        results = run_modes(runner, options.build, options.modes, Path(scratch))

    for mode in options.modes:
        own = [result for result in results if result.name.startswith(mode)]
        counts = re.findall(r"(\d+) passed", "".join(r.output for r in own if "-pytest-" in r.name))
        print(
            f"{mode}: {sum(map(has_passed, own))} of {len(own)} programs passed,"
            f" with {sum(map(int, counts))} Python tests"
        )
    slowest = sorted(results, key=lambda result: result.seconds, reverse=True)[:8]
    print("Slowest:", ", ".join(f"{result.name} {result.seconds:.0f} s" for result in slowest))
    return runner.finish(all(map(has_passed, results)))


if __name__ == "__main__":
    sys.exit(main())
