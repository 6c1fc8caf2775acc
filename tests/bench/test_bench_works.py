"""Each kind of work runs, and its calls give what its f64 reference does."""

import pytest
import torch

from bench import long_sums, product_shapes, sweep, works
from bench.harness.comparing import Case, measure, measure_case, print_table

CPU = torch.device("cpu")
SMALL = {
    works.listed: (2, 3, 5, 700, "f32", "tn"),
    works.trained: (2, 300, 4, 6, "f32"),
    works.batched: (9, 1, 1, 128, "tf32", "nt"),
    works.ragged: (3, 80, 4, 9, "f32", "nt", 0.5),
    works.weight_gradient: (3, 800, 4, 8, "f32", 1.5),
    works.tiny_groups: (50, 4, 16, 16, "f32"),
    works.attended: (2, 3, 9, 9, 16, "f32", "causal"),
    works.layered: (3, 10, 2, 12, 7, "f32"),
}


@pytest.mark.parametrize("make", SMALL, ids=lambda make: make.__name__)
def test_both_sides_compute_the_reference(make):
    outcome = measure_case(Case(make, SMALL[make]), CPU, rounds=1)
    assert 0 < outcome.error < 1e-5
    assert 0 < outcome.peer_error < 1e-5
    assert outcome.is_exact


def test_every_case_has_the_arguments_of_its_kind():
    drawn = sweep.draw_cases(0, 200, list(sweep.OPERATIONS))
    for make, arguments in long_sums.CASES + product_shapes.CASES + drawn:
        assert [isinstance(x, str) for x in arguments] == [isinstance(x, str) for x in SMALL[make]]


def test_a_wrong_result_shows(capsys):
    case = Case(works.batched, SMALL[works.batched])
    work = case.make(*case.arguments)
    outcome = measure(work._replace(covey=lambda: [-work.covey()[0]]), CPU, rounds=1)
    assert outcome.error == pytest.approx(2)
    assert not print_table([(case, outcome)])
    assert "too large" in capsys.readouterr().out


def test_a_seed_names_a_sweep():
    first, again, other = (sweep.draw_cases(seed, 30, ["list", "batch"]) for seed in (1, 1, 2))
    assert first == again != other
    assert {case.make for case in first} == {works.listed, works.batched}


def test_drawn_cases_run_and_are_charted(tmp_path):
    cases = [sweep.draw_cases(0, 1, [name], scale=1e-4)[0] for name in sweep.OPERATIONS]
    rows = [(case, measure_case(case, CPU, rounds=1)) for case in cases]
    assert all(outcome.is_exact for _, outcome in rows)
    sweep.draw_chart(rows, "A sweep", tmp_path / "sweep.svg")
    assert str(cases[0]) in (tmp_path / "sweep.svg").read_text()
