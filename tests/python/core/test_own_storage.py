"""Every result and gradient owns its storage, unless the caller asks to share it."""

import io
import pickle

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

import covey
from attention_checks import as_lists, packed_operands
from gemm_checks import assert_exact_products, operands

SHARED_BYTES = 8 << 20
SIZES = [(3, 5, 2), (64, 40, 2), (1, 1, 2), (0, 4, 2), (7, 9, 2)]


def storage_count(tensors):
    return len({x.untyped_storage()._cdata for x in tensors})


def assert_each_owns_its_storage(tensors):
    assert storage_count(tensors) == len(tensors) > 1
    for x in tensors:
        assert (x.untyped_storage().nbytes(), x.storage_offset()) == (x.nbytes, 0)
        assert x.untyped_storage().resizable()


def attention_lists(device):
    lists = as_lists(*packed_operands([3, 0, 9], device=device))
    return [[x.clone() for x in members] for members in lists]


def trainable(*lists):
    return [x.requires_grad_() for members in lists for x in members]


def gradients(results, leaves):
    return torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])


def test_results_of_each_eager_path(device, route):
    A, B = operands(SIZES * 30, device=device)
    D = covey.gemm(A, B)
    assert_exact_products(D, A, B)
    assert_each_owns_its_storage(D)
    assert_each_owns_its_storage(covey.plan(A, B).run())
    assert_each_owns_its_storage(covey.compat.grouped_matmul(A, B))
    with torch.autocast(device):
        assert_each_owns_its_storage(covey.gemm(A, B))
    out, lse = covey.attention(*attention_lists(device), return_lse=True)
    assert_each_owns_its_storage(out + lse)


@pytest.mark.parametrize("share_storage", [False, True])
def test_gradients(device, route, share_storage):
    A, B = operands(SIZES, device=device)
    bias = [b[0].clone() for b in B]
    leaves = trainable(A, B, bias)
    D = covey.gemm(A, B, bias=bias, share_storage=share_storage)
    assert_each_owns_its_storage(gradients(D, leaves))

    lists = attention_lists(device)
    leaves = trainable(*lists)
    out = covey.attention(*lists, share_storage=share_storage)
    assert_each_owns_its_storage(gradients(out, leaves))
    for results in (D, out):
        assert storage_count(results) == (
            1 if share_storage and route == "direct" else len(results)
        )


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("share_storage", [False, True])
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_results_never_share(device, tracer, share_storage):
    class Both(torch.nn.Module):
        def forward(self, A, B, Q, K, V):
            D = covey.gemm(A, B, share_storage=share_storage)
            return D + covey.attention(Q, K, V, share_storage=share_storage)

    A, B = operands(SIZES, device=device)
    arguments = A, B, *attention_lists(device)
    if tracer == "compile":
        traced = torch.compile(Both(), fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(Both(), arguments).module()
    results = traced(*arguments)
    assert_exact_products(results[: len(A)], A, B)
    assert_each_owns_its_storage(results)


def test_gradients_that_come_as_pieces_of_one(device):
    A, B = operands([(3, 5, 2)] * 4, device=device)
    C = trainable(covey.gemm(A, B))
    torch.cat(covey.gemm(A, B, C)).square().sum().backward()
    assert_each_owns_its_storage([c.grad for c in C])


def test_accelerate_saves_every_merged_weight(device, tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4))).to(device)
    up, down = operands([(8, 8, 2)] * 4, device=device)
    with torch.no_grad():
        merged = covey.gemm(up, down, [layer.weight for layer in model])
    for layer, weight in zip(model, merged, strict=True):
        layer.weight = torch.nn.Parameter(weight)
    Accelerator().save_model(model, tmp_path)
    saved = load_file(tmp_path / "model.safetensors", device=device)
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)


def test_a_saved_result_or_gradient_holds_its_own_values_alone(device):
    A, B = operands(SIZES, device=device)
    leaves = trainable(A)
    D = covey.gemm(A, B)
    for tensor in (D[0].detach(), gradients(D, leaves)[0]):
        file = io.BytesIO()
        torch.save(tensor, file)
        file.seek(0)
        assert torch.load(file).untyped_storage().nbytes() == tensor.nbytes


def test_pickled_results_take_their_own_size(device):
    D = covey.gemm(*operands([(32, 32, 2)] * 256, device=device))
    assert len(pickle.dumps(D)) < 1.2 * 2**20


def test_growing_one_result_leaves_the_next_alone(device):
    A, B = operands([(2, 2, 2), (2, 2, 2), (0, 2, 2), (2, 2, 2)], device=device)
    D = covey.gemm(A, B)
    D[0].resize_(8, 8).fill_(99)
    torch.ones(8, 8, device=device, out=D[2])
    assert_exact_products(D[1::2], A[1::2], B[1::2])


def test_shared_allocations_are_bounded(device):
    A, B = operands([(512, 512, 1)] * 9 + [(2048, 1025, 1), (4, 4, 1)], device=device)
    D = covey.gemm(A, B, share_storage=True)
    assert_exact_products(D, A, B)
    assert storage_count(D[:8]) == 1
    for d in D:
        assert d.untyped_storage().nbytes() <= max(SHARED_BYTES, d.nbytes)


def test_a_survivor_keeps_shared_memory(device):
    A, B = operands(SIZES, device=device)
    survivor = covey.gemm(A, B, share_storage=True)[1]
    covey.gemm(A, B, alpha=float("nan"), share_storage=True)
    assert_exact_products([survivor], A[1:2], B[1:2])


def test_sharing_holds_under_autocast(device):
    with torch.autocast(device):
        D = covey.gemm(*operands(SIZES, device=device), share_storage=True)
        out = covey.attention(*attention_lists(device), share_storage=True)
    assert storage_count(D) == storage_count(out) == 1


def test_share_storage_must_be_a_bool():
    with pytest.raises(TypeError, match="share_storage must be a bool, not str"):
        covey.gemm(*operands(SIZES), share_storage="no")
    with pytest.raises(TypeError, match="share_storage must be a bool, not int"):
        covey.attention(*attention_lists("cpu"), share_storage=0)


@pytest.mark.gpu
@pytest.mark.parametrize("share_storage", [False, True])
def test_no_memory_for_one_result_frees_the_others_and_raises_torchs_error(route, share_storage):
    A, B = operands([(4, 4, 1)] * 70 + [(2**18, 2**18, 1), (4, 4, 1)], device="cuda")
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        covey.gemm(A, B, share_storage=share_storage)
    assert torch.cuda.memory_allocated() <= before
    assert_exact_products(covey.gemm(A[:70], B[:70]), A[:70], B[:70])
