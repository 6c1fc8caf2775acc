"""DTensor operands and parameters, in two CPU processes, against one process's plain tensors."""

import re

import pytest
import torch
from torch.testing import assert_close

import dtensor_ranks
from dtensor_ranks import BY_COLUMN, BY_EXPERT, BY_GROUP, CASES, SOME, draw, outcome
from processes import RANKS, results_of_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of_ranks(dtensor_ranks.__file__, tmp_path_factory.mktemp("ranks"))


def plain_outcome(name):
    call, shapes, _ = CASES[name]
    return outcome(call, draw(shapes))


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(ranks, name):
    assert_close([results[name] for results in ranks], [plain_outcome(name)] * RANKS)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("way", ["grid", "compiled"])
def test_on_a_mesh_of_two_dimensions_and_compiled(ranks, way, name):
    assert_close([results[way][name] for results in ranks], [plain_outcome(name)] * RANKS)


def test_partial_sums_as_an_operand(ranks):
    wanted = outcome(dtensor_ranks.chained, draw(CASES[BY_GROUP][1]))
    assert_close([results["chained"] for results in ranks], [wanted] * RANKS)


def test_an_infinite_bias_is_added_once(ranks):
    assert all(results["masked"].isneginf().all() for results in ranks)


def test_sharded_weights_stay_where_they_are(ranks):
    """The one exchange is of the projection."""
    wanted = {BY_EXPERT: (0, True), BY_GROUP: (0, True), BY_COLUMN: (1, True)}
    assert [results["traffic"] for results in ranks] == [wanted] * RANKS


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("offs", "ValueError: offs falls, or passes 7, first at position 2"),
        ("index", "ValueError: choice 0 .* has the index 4"),
        ("plain", "TypeError: bias is a Tensor, but a is a DTensor"),
        ("mesh", "ValueError: bias is on DeviceMesh"),
        ("shape", "ValueError: .*offs"),
        ("out", "TypeError: out is given"),
        ("function", "NotImplementedError: activation is a function"),
    ],
)
def test_every_process_refuses(ranks, fault, message):
    for results in ranks:
        assert re.match(message, results["refusals"][fault])


def test_muon(ranks):
    wanted = dtensor_ranks.trained_by_muon(lambda x, _: x)
    last_place = 0.1 * torch.finfo(torch.bfloat16).eps  # Of one update.
    assert_close([results["muon"] for results in ranks], [wanted] * RANKS, rtol=0, atol=last_place)
