"""covey.lora in graphs and on streams, and a bad index on a GPU."""

import pytest
import torch

import covey
from launch_checks import capture, kernels_of_warm_calls
from lora_checks import assert_same, by_loop, new_batch, training_step

pytestmark = pytest.mark.gpu

# Tokens, adapters, k, n, rank and dtype, for each way through the library.
WAYS = {
    "one launch": (40, 5, 512, 256, 16, torch.bfloat16),
    "two launches": (3, 5, 4096, 256, 64, torch.float16),
    "tiles": (5000, 5, 512, 256, 16, torch.bfloat16),
    "composed": (5000, 5, 512, 256, 16, torch.float32),
}


@pytest.fixture(params=WAYS)
def batch(request):
    return new_batch(*WAYS[request.param], "cuda")


def test_a_replay_follows_new_indices(batch):
    graph, (out, step) = capture(lambda: (covey.lora(*batch), training_step(batch)))
    for first, end in [(2, 3), (-1, 5), (-1, 0)]:
        batch.index.random_(first, end)
        graph.replay()
        assert_same(out, by_loop(*batch))
        assert_same(step, training_step(batch))


def test_each_call_reads_what_the_one_before_has_written(batch):
    """A call's kernels may start before the stream's last one ends."""
    x, index, a, b = batch
    rows, b = x.clone(), b.repeat(1, x.shape[1] // b.shape[1], 1)

    def chain(wait):
        first, second = rows.copy_(x), x.clone()
        for _ in range(6):
            covey.lora(first, index, a, b, scale=2**-4, out=second)
            first, second = second, first
            wait()
        return second

    expected = chain(torch.cuda.synchronize).clone()
    graph, found = capture(lambda: chain(lambda: None))
    graph.replay()
    assert_same(found, expected)


def test_warm_calls_neither_copy_nor_wait(batch, tmp_path):
    trained, out = batch.trainable(), covey.lora(*batch)

    def work():
        covey.lora(*batch, out=out)
        torch.autograd.grad(covey.lora(*trained), trained.floats(), out)

    kernels = kernels_of_warm_calls(work, 2, tmp_path)
    assert kernels
    assert all(name.startswith("covey_") for name in kernels), kernels


@pytest.mark.parametrize("bad", [-2, 5, 2**32])
def test_a_bad_index_spoils_its_row_and_the_next_call_raises(batch, bad):
    batch.index[1] = -1
    expected, out = by_loop(*batch), torch.zeros(len(batch.x), 256).to(batch.x)
    batch.index[1] = bad
    for given in (out, None):
        found = covey.lora(*batch, out=given)
        torch.cuda.synchronize()
        with pytest.raises(ValueError, match=r"index\[1\] of an earlier LoRA call"):
            covey.lora(*batch)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        expected[1] = torch.nan
    covey.check_errors()
