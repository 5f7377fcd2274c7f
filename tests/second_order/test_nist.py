import jax
import numpy as np
import pytest

import optax_ext as ox
from bench import nist_problems

pytestmark = pytest.mark.usefixtures("nist_data")


def runs(name, method):
    problem = nist_problems.load(name)
    loss = ox.least_squares(problem.residual)
    for start in problem.starts:
        result = ox.minimize(loss, start, method(), batch=problem.data, max_steps=10_000)
        yield problem.digits(result.params), result.status


def digits(name):
    for count, status in runs(name, ox.levenberg_marquardt):
        assert status is ox.Status.CONVERGED, name
        yield count


@pytest.mark.slow
def test_bfgs_solves_53_runs(x64):
    scores = [(name, count) for name in nist_problems.MODELS for count, _ in runs(name, ox.bfgs)]
    assert len([run for run in scores if run[1] >= nist_problems.SOLVED_DIGITS]) >= 53, scores


@pytest.mark.slow
def test_all_54_runs_match_the_certified_values(x64):
    scores = {name: list(digits(name)) for name in nist_problems.MODELS}
    assert np.size(list(scores.values())) == 54
    assert np.min(list(scores.values())) >= nist_problems.SOLVED_DIGITS, scores
    assert np.mean(list(scores.values())) >= 10.0, scores


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Misra1a", "Misra1b", "Kirby2", "Nelson", "Roszman1"])
def test_weights_of_very_different_sizes_in_float32(name):
    assert min(digits(name)) >= nist_problems.SOLVED_DIGITS


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["MGH17", "Bennett5"])
def test_float32_claims_no_minimum_short_of_the_certified_one(name):
    problem = nist_problems.load(name)
    loss = ox.least_squares(problem.residual)
    result = ox.minimize(loss, problem.starts[0], batch=problem.data, max_steps=10_000)
    with jax.enable_x64(True):
        ours, least = (
            loss(np.float64(w), problem.data) for w in (result.params, problem.certified)
        )
    assert result.status is not ox.Status.CONVERGED or float(ours) < 1.002 * float(least)
