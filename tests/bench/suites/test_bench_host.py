"""The host cases, and reading the C program's output, with a script in the program's place."""

from bench.suites import host
from bench.suites.lists import ListCase, load_cases

CASES = [ListCase("two", "f16", [(1, 2, 3), (4, 5, 6)]), ListCase("one", "f16", [(7, 8, 9)])]
DIES_HALFWAY = """#!/bin/sh
cat >"$0.input"
cat <<END
two list kernel wide_128x64
two list kernel general_32x32
two list kernel general_64x64
two list us 9
two list us 2
two list us 3
two create failed no memory left
two run wrong not zero
one list us 1
END
printf 'one li'
echo "stopped after $1 bursts" >&2
exit 3
"""


def test_host_cases_are_as_long_as_their_names_say():
    for name, case in host.derive(load_cases()).items():
        assert len(case.sizes) == int(name.rpartition("-")[2])


def test_times_faults_and_a_crash_reach_their_own_entries(tmp_path):
    program = tmp_path / "program"
    program.write_text(DIES_HALFWAY)
    program.chmod(0o755)
    entries = host.times_from_c(program, CASES, 3)
    assert (tmp_path / "program.input").read_text() == "two 2 1 2 3 4 5 6\none 1 7 8 9"
    assert entries["two"]["list"] == {"us": 3, "rounds_us": [9, 2, 3], "families": 2}
    assert entries["two"]["create"] == {"absent": "failed", "reason": "no memory left"}
    assert entries["two"]["run"] == {"absent": "wrong", "reason": "not zero"}
    assert entries["one"]["list"]["reason"].endswith("code 3: stopped after 3 bursts")


def test_a_program_that_is_not_built_is_missing(tmp_path):
    entries = host.times_from_c(tmp_path / "program", CASES, 3)
    assert {entry["absent"] for case in entries.values() for entry in case.values()} == {"missing"}
