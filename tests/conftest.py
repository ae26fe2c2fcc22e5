import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxnorm as jn

jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["xla", "cpu" if jax.default_backend() == "cpu" else "gpu"])
def implementation(request):
    """Runs the test on XLA and on this device's kernels. A kernel asked for by name runs or raises."""
    with jn.use_implementation(request.param):
        yield request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The GPU kernels cover fewer cases than the CPU's; a test of another one skips with their reason."""
    try:
        return (yield)
    except NotImplementedError as refusal:
        if item.funcargs.get("implementation") == "gpu" and str(refusal).startswith("The 'gpu' implementation cannot"):
            pytest.skip(str(refusal))
        raise


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def pytest_addoption(parser):
    parser.addoption("--pretrained", action="store_true", help="also run the tests that download a model")
    parser.addoption("--notebooks", action="store_true", help="also run the notebooks, at a reduced size")
