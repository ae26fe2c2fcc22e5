import contextlib
import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxnorm as jn
from jaxnorm._primitives import operation

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The suite's time goes into tracing and compiling, which these two settings shorten.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


KERNELS = "cpu" if jax.default_backend() == "cpu" else "gpu"

# The XLA path is arranged for each platform's compiler. As a context, this choice is part of jit's cache key.
_arranged_for = jax.make_user_context(None)


@pytest.fixture(scope="session", autouse=True)
def _any_arrangement_runs_here():
    def site_of(*args):
        site = real(*args)
        return site._replace(platform=_arranged_for.value or site.platform)

    real = operation.site_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operation, "site_of", site_of)
        yield


@contextlib.contextmanager
def running_as(name):
    """ "xla for cuda" runs the GPU's arrangement of the XLA path on this device. A named kernel runs or raises."""
    name, _, platform = name.partition(" for ")
    with jn.use_implementation(name), _arranged_for(platform or None):
        yield name


@pytest.fixture(params=["xla", KERNELS, pytest.param("xla for cuda", marks=pytest.mark.slow)])
def implementation(request):
    """Runs the test on XLA and on this device's kernels."""
    with running_as(request.param) as name:
        yield name


@pytest.fixture(params=["xla", KERNELS, "xla for cuda", pytest.param("xla for tpu", marks=pytest.mark.slow)])
def every_formulation(request):
    with running_as(request.param) as name:
        yield name


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip("pass --slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The GPU kernels cover fewer cases than the CPU's; a test of another one skips with their reason."""
    try:
        return (yield)
    except NotImplementedError as refusal:
        if "gpu" in map(item.funcargs.get, ("implementation", "every_formulation")) and str(refusal).startswith(
            "The 'gpu' implementation cannot"
        ):
            pytest.skip(str(refusal))
        raise


@pytest.fixture
def quick_compiles():
    """For tests of logic, and not of rounding. Most of their time would go into optimizing tiny programs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take long or need much memory")
    parser.addoption("--pretrained", action="store_true", help="also run the tests that download a model")
    parser.addoption("--notebooks", action="store_true", help="also run the notebooks, at a reduced size")
