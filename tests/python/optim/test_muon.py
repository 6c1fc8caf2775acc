"""covey.optim.Muon against torch.optim.Muon."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import covey
from covey.optim import Muon, _newton_schulz
from covey.optim._newton_schulz import STRIP, working_bytes

# Wide, tall and square; with rows that are not aligned; with several strips, of which one is short.
SHAPES = [(5, 33), (33, 5), (16, 16), (5, 33), (1, 7), (STRIP + 9, 300), (530, 2 * STRIP + 3)]
SMALL = SHAPES[:5]


def new_parameters(shapes, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    return [nn.Parameter(torch.randn(shape, dtype=dtype, device=device) / 8) for shape in shapes]


def take_steps(optimizer, seeds):
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    for seed in seeds:
        torch.manual_seed(seed)
        for x in parameters:
            x.grad = torch.randn(x.shape, dtype=x.dtype, device=x.device)
        optimizer.step()
    return [x.detach() for x in parameters]


def momenta(optimizer):
    return [state["momentum_buffer"] for state in optimizer.state.values()]


def exact_update(direction, steps=5):
    x = direction.double() / direction.double().norm()
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x


def assert_moved_alike(ours, theirs, starts):
    """Each route rounds to bfloat16 in fifteen products, and later steps magnify that."""
    for found, wanted, start in zip(ours, theirs, starts, strict=True):
        assert (
            torch.dist(found.double(), wanted.double()) <= 0.05 * (wanted - start).double().norm()
        )


@pytest.fixture
def _thin_strips(monkeypatch):
    """Small matrices are then cut as large ones are."""
    monkeypatch.setattr(_newton_schulz, "STRIP_VOLUME", 1)


@pytest.mark.usefixtures("_thin_strips")
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_it_is_as_exact_as_torch(device, steps):
    errors = []
    for kind in Muon, torch.optim.Muon:
        zeros = [nn.Parameter(torch.zeros(shape, device=device)) for shape in SHAPES]
        take_steps(kind(zeros, lr=1, ns_steps=steps), [0])
        exact = [
            -(max(1, x.shape[0] / x.shape[1]) ** 0.5) * exact_update(x.grad, steps) for x in zeros
        ]
        errors.append(
            [torch.dist(x.double(), y) / y.norm() for x, y in zip(zeros, exact, strict=True)]
        )
    for ours, theirs in zip(*errors, strict=True):
        assert ours <= theirs + torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False},
        {"momentum": 0.0, "weight_decay": 0.0},
        {"momentum": 0.5, "weight_decay": 2.0},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 0},
        {"ns_steps": 4, "ns_coefficients": (2.0, -1.5, 0.5)},
        {"eps": 100.0},
        {"lr": torch.tensor([0.2])},
    ],
    ids=str,
)
def test_torchs_options(device, options):
    ours, theirs = (
        kind(new_parameters(SMALL, device), **{"lr": 0.1} | options)
        for kind in (Muon, torch.optim.Muon)
    )
    found, wanted = take_steps(ours, range(3)), take_steps(theirs, range(3))
    assert_moved_alike(found, wanted, new_parameters(SMALL, device))
    assert_close(momenta(ours), momenta(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_beside_a_transposed_parameter(device, dtype):
    def mixed():
        others = [nn.Parameter(x.detach().T) for x in new_parameters(SMALL, device)]
        return new_parameters(SMALL, device, dtype) + others

    found, wanted = (take_steps(kind(mixed(), lr=0.5), [0, 1]) for kind in (Muon, torch.optim.Muon))
    assert_moved_alike(found, wanted, mixed())


@pytest.mark.parametrize("lr", [0.01, 0.02, 0.05])
def test_bfloat16_weights_decay_as_in_torch(device, lr):
    results = []
    for kind in Muon, torch.optim.Muon:
        (x,) = new_parameters([(16, 64)], device, torch.bfloat16)
        x.grad = torch.zeros_like(x)
        kind([x], lr=lr).step()
        results.append(x)
    assert torch.equal(*results)


def test_a_bfloat16_momentum_is_not_normalised():
    optimizer = Muon(new_parameters([(4, 6)], dtype=torch.bfloat16), momentum=0.5, nesterov=False)
    take_steps(optimizer, [0])
    assert momenta(optimizer)[0].equal(optimizer.param_groups[0]["params"][0].grad / 2)


@pytest.mark.parametrize("budget", [0, 2 * working_bytes(12, 20), 2**29])
def test_a_stack_is_its_matrices_under_any_budget(device, budget):
    stacks = new_parameters([(5, 12, 20), (3, 20, 12), (12, 20), (0, 4, 4), (4, 0)], device)

    def matrices(tensors):
        return [y for x in tensors[:3] for y in x.detach().clone().view(-1, *x.shape[-2:])]

    starts, alone = matrices(stacks), matrices(stacks)
    for x in stacks:
        x.grad = torch.randn_like(x)
    stacks[0].grad[1] *= 1000
    for x, gradient in zip(alone, matrices([x.grad for x in stacks]), strict=True):
        x.grad = gradient
    Muon(stacks, lr=0.1, memory_budget=budget).step()
    torch.optim.Muon(alone, lr=0.1).step()
    assert_moved_alike(matrices(stacks), alone, starts)


@pytest.mark.usefixtures("_thin_strips")
def test_a_nan_or_an_idle_expert_concerns_no_other_matrix(device):
    stack = torch.ones(3, STRIP + 8, STRIP + 8, device=device)
    stack.grad = torch.randn_like(stack)
    stack.grad[0, 0, 0], stack.grad[1] = torch.nan, 0
    Muon([stack], lr=0.5, weight_decay=1).step()
    assert stack[0].isnan().all()
    assert (stack[1] == 0.5).all()
    assert stack[2].isfinite().all()


def test_only_half_of_a_large_symmetric_product_is_computed():
    side, length = 16 * STRIP, 64 * STRIP
    x = torch.empty(side, length, device="meta")
    x.grad = torch.empty_like(x)
    with FlopCounterMode(display=False) as counter:
        Muon([x], ns_steps=1).step()
    lower, mirrored = 136 * STRIP**2, 120 * STRIP**2
    wanted = lower * (length + side) + 2 * mirrored * STRIP + side * side * length
    assert counter.get_total_flops() == 2 * wanted


@pytest.mark.gpu
def test_a_step_stays_within_its_budget():
    budget = 16 * 2**20
    shapes = [(40, 300, 700), (1000, 500)] + [(512, 512)] * 20
    optimizer = Muon(new_parameters(shapes, "cuda"), memory_budget=budget)
    parameters = optimizer.param_groups[0]["params"]

    def requested(when):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]

    held = requested("current") + 2 * sum(x.nbytes for x in parameters)  # Gradients and momenta.
    take_steps(optimizer, [0])
    assert requested("current") <= held
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    borrowed = requested("peak") - requested("current")
    assert budget / 2 < borrowed <= budget + 2**20


@pytest.mark.gpu
@pytest.mark.usefixtures("_thin_strips")
def test_a_step_can_be_captured():
    eager, captured = (Muon(new_parameters(SHAPES, "cuda"), lr=0.1) for _ in range(2))
    wanted, found = take_steps(eager, [0, 0, 0]), take_steps(captured, [0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(2):
        graph.replay()
    assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(("first", "second"), [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)])
def test_state_loads_both_ways(first, second):
    saver = first(new_parameters(SMALL), lr=0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    starts = [x.clone() for x in take_steps(saver, [0, 1])]
    file = io.BytesIO()
    torch.save(saver.state_dict(), file)
    loader = second([nn.Parameter(x.clone()) for x in starts])
    assert (
        loader.state_dict()["param_groups"][0].keys()
        == saver.state_dict()["param_groups"][0].keys()
    )
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_moved_alike(take_steps(loader, [2]), take_steps(saver, [2]), starts)
    assert_close(momenta(loader), momenta(saver))


def test_a_copy_keeps_the_budget():
    optimizer = Muon(new_parameters(SMALL), memory_budget=123)
    assert copy.deepcopy(optimizer).memory_budget == 123
    assert pickle.loads(pickle.dumps(optimizer)).memory_budget == 123


def test_groups_a_closure_a_scheduler_and_a_parameter_without_a_gradient():
    results = []
    for kind in Muon, torch.optim.Muon:
        first, second, unused = parameters = new_parameters([(6, 9), (9, 4), (3, 3)])
        groups = [{"params": [first, unused]}, {"params": [second], "lr": 0.3, "ns_steps": 3}]
        optimizer = kind(groups, lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            optimizer.zero_grad()
            loss = first.cos().sum() + second.cos().sum()
            assert optimizer.step(lambda loss=loss: (loss.backward(), 7)[1]) == 7
            scheduler.step()
        assert unused not in optimizer.state
        results.append(parameters)
    assert_moved_alike(*results, new_parameters([(6, 9), (9, 4), (3, 3)]))


@pytest.mark.usefixtures("_thin_strips")
def test_steps_with_changing_gradients_and_modes_equal_a_fresh_optimizers(device):
    """An optimizer keeps views from step to step, over memory that others use in between."""
    kept, fresh = (new_parameters(SHAPES[3:], device) for _ in range(2))
    optimizer = Muon(kept, momentum=0.0)
    for step, idle in enumerate([None, None, 0, 0, 3, None]):
        for at, (x, y) in enumerate(zip(kept, fresh, strict=True)):
            x.grad = y.grad = None if at == idle else torch.randn_like(x)
        with torch.inference_mode(step == 2):
            optimizer.step()
        Muon(fresh, momentum=0.0).step()
        assert_close(kept, fresh, rtol=0, atol=0)


def test_autograd_sees_that_a_step_changed_the_weights():
    (x,) = new_parameters([(4, 4)])
    loss = x.square().sum()
    take_steps(Muon([x]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("_compile_afresh")
def test_autocast_and_compile_change_nothing():
    plain, other = (Muon(new_parameters(SMALL)) for _ in range(2))
    other.step = torch.compile(other.step, backend="eager")
    with torch.autocast("cpu", torch.float16):
        found = take_steps(other, [0])
    assert_close(found, take_steps(plain, [0]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": torch.ones(2)},
        {"momentum": -1},
        {"weight_decay": -1},
        {"adjust_lr_fn": "other"},
        {"ns_steps": 100},
        {"ns_coefficients": (1, 2)},
        {"params": []},
        {"params": [torch.ones(3)]},
        {"params": [torch.ones(2, 2, 2, 2)]},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [Muon, torch.optim.Muon])
def test_it_refuses_what_torch_refuses(kind, options):
    with pytest.raises(ValueError, match=r"\w"):
        take_steps(kind(**{"params": new_parameters(SMALL)} | options), [0])


@pytest.mark.parametrize(
    ("gradient", "kind", "message"),
    [
        (torch.ones(2, 2, dtype=torch.complex64), RuntimeError, "complex"),
        (torch.ones(2, 2).to_sparse(), RuntimeError, "sparse"),
        (torch.ones(2), ValueError, r"shape \[2\]"),
    ],
)
def test_a_refused_step_changes_nothing(gradient, kind, message):
    good, bad = torch.ones(3, 3), torch.ones(gradient.shape, dtype=gradient.dtype)
    good.grad, bad.grad = torch.ones(3, 3), gradient
    optimizer = Muon([good])
    optimizer.add_param_group({"params": [bad]})
    with pytest.raises(kind, match=message):
        optimizer.step()
    assert (good == 1).all()
    assert not optimizer.state


@pytest.mark.parametrize(
    ("budget", "kind"), [(-1, ValueError), (1e9, TypeError), (True, TypeError)]
)
def test_a_bad_budget(budget, kind):
    with pytest.raises(kind, match="memory_budget"):
        covey.optim.Muon(new_parameters(SMALL), memory_budget=budget)
