import os
import pathlib

import hypothesis
import jax
import pytest

os.environ["KERAS_BACKEND"] = "jax"

# The programs here are tiny, so nearly all the time goes into compiling them.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update(
    "jax_compilation_cache_dir", str(pathlib.Path(__file__).parents[1] / ".cache/jax")
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 4)
# On a GPU, the tests' own models and optax's oracles would be good to three digits only.
# core/test_products.py checks that graftax does not depend on this.
jax.config.update("jax_default_matmul_precision", "highest")
if jax.__version__.startswith("0.10."):
    # This halves the time again. Later versions of XLA abort on the first flag.
    _FLAGS = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + _FLAGS

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    # Shrinking compiles hundreds of programs. The deep profile does it.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "deep",
    hypothesis.settings.get_profile("quick"),
    derandomize=False,
    max_examples=1000,
    phases=list(hypothesis.Phase),
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


_tests_run = 0


@pytest.fixture(autouse=True)
def _bounded_compilation_caches():
    """Each compiled program holds memory mappings, and a process may have only so many."""
    global _tests_run
    yield
    _tests_run += 1
    if _tests_run % 200 == 0:
        jax.clear_caches()
