"""Every method under Optax's wrappers and in Flax's loops.

The table in docs/chaining.md is the expected result. For each of its rows, a function here tries a
method in that set-up and returns the cell that it has earned.
"""

import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext as ox
from optax_ext.flax import TrainState, nnx_function
from tests.contract.methods import BATCH, LOSS, NAN_BATCH, Kind, each, residual, start
from tests.helpers import flat, train, training_step

DISTANCE = ox.least_squares(lambda w, centre: w - centre)
ONES = np.ones(2, "f")


def table():
    page = (Path(__file__).parents[2] / "docs" / "chaining.md").read_text()
    lines = page[page.index("| Set-up") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(map(Kind, header[1:]), row[1:], strict=True)) for row in rows}


def verdict(holds):
    return "yes" if holds else "no"


def runner(optimizer, loss=LOSS, first=None):
    step = jax.jit(training_step(loss, optimizer))

    def run(batches):
        params = start() if first is None else first
        state = optimizer.init(params)
        for batch in batches:
            params, state = step(params, state, batch)
        return params

    return run


def is_like_bare(method, params, steps):
    return flat(params) == pytest.approx(flat(method.run([BATCH] * steps)[0]), abs=1e-3)


def clipping(method):
    params = runner(optax.chain(optax.clip_by_global_norm(0.3), method.build()))([BATCH] * 40)
    return verdict(LOSS(params, BATCH) < LOSS(start(), BATCH) / 4)


def trains_the_kernel_alone(optimizer):
    params = runner(optimizer)([BATCH] * 30)
    return verdict(params["bias"] == 0 and LOSS(params, BATCH) < 0.7 * LOSS(start(), BATCH))


BIAS = {"kernel": False, "bias": True, "absent": None}


def freezing_in_front(method):
    return trains_the_kernel_alone(optax.chain(optax.freeze(BIAS), method.build()))


def freezing_around(method):
    return trains_the_kernel_alone(ox.freeze(method.build(), BIAS))


def weight_decay(method):
    """The decay moves the minimum from 1 to 1/2."""
    optimizer = optax.chain(optax.add_decayed_weights(2.0), method.build())
    path, _ = train(DISTANCE, optimizer, jnp.float32(1), 200, ONES)
    return verdict(abs(path[-1] - 0.5) < 0.05)


def scaling_after(method):
    """A method that has found the whole step to the minimum now overshoots it."""
    optimizer = optax.chain(method.build(), optax.scale(3.0))
    (before, after), _ = train(DISTANCE, optimizer, jnp.float32(0), 1, ONES)
    return verdict(DISTANCE(after, ONES) < DISTANCE(before, ONES))


def injecting(method):
    static = inspect.signature(method.factory).parameters.keys() & {"memory_size", "max_size"}
    factory = optax.inject_hyperparams(method.factory, static)
    params = runner(factory(*method.arguments, **method.keywords))([BATCH] * 3)
    return verdict(is_like_bare(method, params, 3))


def skipping_nans(method):
    params = runner(optax.apply_if_finite(method.build(), 1))([BATCH, NAN_BATCH, BATCH, BATCH])
    return verdict(is_like_bare(method, params, 3))


def accumulating(method):
    """Both pairs of batches have the same mean gradient, but a last batch at 0 forbids any step."""
    optimizer = optax.MultiSteps(method.build(), 2)
    if not is_like_bare(method, runner(optimizer)([BATCH] * 6), 3):
        return "no"
    run = runner(optimizer, DISTANCE, jnp.float32(0))
    unequal, equal = run([4 * ONES, 0 * ONES] * 3), run([2 * ONES] * 6)
    return "yes" if np.isclose(unequal, equal) else "last batch"


def refused_or_training(optimizer):
    try:
        optimizer.init(start())
    except TypeError as error:
        return "error" if "freeze" in str(error) else str(error)
    return trains_the_kernel_alone(optimizer)


def masking(method):
    inner = optax.masked(method.build(), jax.tree.map(np.logical_not, BIAS))
    return refused_or_training(optax.chain(inner, optax.freeze(BIAS)))


def partitioning(method):
    parts = {False: method.build(), True: optax.set_to_zero()}
    return refused_or_training(optax.partition(parts, BIAS))


SETUPS = {
    "`clip_by_global_norm` in front": clipping,
    "`optax.freeze` in front": freezing_in_front,
    "`ox.freeze` around": freezing_around,
    "`add_decayed_weights` in front": weight_decay,
    "`scale` after": scaling_after,
    "`inject_hyperparams`": injecting,
    "`apply_if_finite`": skipping_nans,
    "`MultiSteps`": accumulating,
    "`masked`": masking,
    "`partition`": partitioning,
}
TABLE = table()


def test_the_table_has_these_rows_and_a_column_for_each_kind():
    assert {row: set(cells) for row, cells in TABLE.items()} == {row: set(Kind) for row in SETUPS}


@pytest.mark.thorough
@each(costly=True)
@pytest.mark.parametrize("row", SETUPS, ids=lambda row: SETUPS[row].__name__)
def test_each_cell_of_the_table(row, method):
    assert SETUPS[row](method) == TABLE[row][method.kind]


@each(costly=True)
def test_train_state(method):
    @jax.jit
    def step(state):
        value, grads = jax.value_and_grad(LOSS)(state.params, BATCH)
        return state.apply_gradients(grads=grads, value=value, value_fn=LOSS, batch=BATCH)

    state = step(step(step(TrainState.create(apply_fn=None, params=start(), tx=method.build()))))
    assert state.step == 3
    assert is_like_bare(method, state.params, 3)


@each(costly=True)
def test_nnx_optimizer(method):
    model = nnx.Dict(kernel=nnx.Param(start()["kernel"]), bias=nnx.Param(start()["bias"]))
    optimizer = nnx.Optimizer(model, method.build(), wrt=nnx.Param)

    def of_model(model, x):
        return residual({"kernel": model.kernel[...], "bias": model.bias[...]}, x)

    @nnx.jit
    def step(model, optimizer):
        loss = ox.least_squares(nnx_function(of_model, model))
        value, grad = jax.value_and_grad(loss)(nnx.state(model, nnx.Param), BATCH)
        optimizer.update(model, grad, value=value, grad=grad, value_fn=loss, batch=BATCH)

    for _ in range(3):
        step(model, optimizer)
    assert is_like_bare(method, nnx.state(model), 3)
