import gc
import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from bench.data import data_path

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=15,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.register_profile(
    "wide", settings.get_profile("seeded"), derandomize=False, max_examples=300
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Most of a test's time goes to tracing and compiling a program that then runs briefly."""
    gc.set_threshold(100_000)  # Tracing makes many objects, and each collection visits them all.
    # OpenBLAS's threads spin while they wait, which starves the other workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Any other selection, such as `-m slow` or `-m ""`, compiles as a user's program does.
    if config.option.markexpr.startswith("not slow"):
        flags = [
            "--xla_backend_optimization_level=0",
            "--xla_llvm_disable_expensive_passes=true",
            "--xla_cpu_parallel_codegen_split_count=1",
            "--xla_cpu_opt_preset=FAST_COMPILE",
        ]
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def nist_data():
    try:
        data_path("nist")
    except FileNotFoundError as error:
        pytest.skip(str(error))


@pytest.fixture
def compilations():
    """A list that grows by one entry for each program that XLA compiles."""
    events = []

    def listen(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 0)()
    assert events, "JAX no longer reports its compilations under this name"
    events.clear()
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
