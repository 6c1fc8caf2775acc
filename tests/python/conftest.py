import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from covey import _native

settings.register_profile(
    "covey",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    phases=[Phase.generate],  # A failure names its problem, and shrinking can take minutes.
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("covey")
torch.set_num_threads(1)  # The references are small: waking threads would cost more.
# Inductor's own loops stay scalar. Its trial of each instruction set would take half a minute.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks all that torch and transformers have imported.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton would report its frozen objects as leaks.


def why_no_gpu():
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    if not _native.GPU_TARGETS:
        return "covey was built without GPU code"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than Ampere"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        if os.environ.get("COVEY_REQUIRE_GPU") == "1":
            pytest.fail(f"COVEY_REQUIRE_GPU is 1, but {reason}", pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["direct", "public"])
def route(request):
    """Runs a test with torch's internals, and with the fallback for a torch that differs."""
    _native.direct_route(request.param == "direct")
    yield request.param
    _native.direct_route(True)


@pytest.fixture
def _compile_afresh():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    # A cache would outlive a change to the backward formula.
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield
