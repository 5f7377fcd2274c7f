"""What holds for every optimizer in a user's own loop."""

import inspect
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import serialization

import optax_ext as ox
from tests import models
from tests.contract.methods import (
    BATCH,
    BOLD,
    DESCENDING,
    GN,
    LM,
    LOOKAHEAD,
    LOSS,
    METHODS,
    NAN_BATCH,
    RULE,
    SEARCH,
    each,
    residual,
    start,
)
from tests.fixtures import saved_state
from tests.helpers import flat, random_tree, relative_error, train, training_step


def test_every_public_optimizer_has_a_line():
    def is_factory(value):
        returns = inspect.isfunction(value) and inspect.signature(value).return_annotation
        return "GradientTransformation" in str(getattr(returns, "__value__", returns))

    # The `scale_by_*` links are the parts of these.
    names = [name for name in ox.__all__ if not name.startswith("scale_by_")]
    public = {name for name in names if is_factory(getattr(ox, name))}
    assert public == {name.partition("-")[0] for name in METHODS}


def types(tree):
    return jax.tree.map(jax.typeof, tree)


@each()
def test_a_jitted_step_trains_and_is_compiled_once(method, compilations):
    params, state = method.run([BATCH])
    compilations.clear()
    for _ in range(29):
        params, state = method.step(params, state, BATCH)
    assert not compilations
    assert LOSS(params, BATCH) < LOSS(start(), BATCH) / 4


@each(thorough=True)
def test_a_plain_loop_compiles_nothing_after_its_first_step(method, compilations):
    def step(params, state):
        return training_step(LOSS, method.build())(params, state, BATCH)

    params, state = step(start(), method.build().init(start()))
    compilations.clear()
    for _ in range(3):
        params, state = step(params, state)
    assert not compilations
    assert flat(params) == pytest.approx(flat(method.run([BATCH] * 4)[0]), abs=1e-3)


@each(thorough=True)
def test_members_under_vmap_and_scan_take_the_steps_that_they_take_alone(method):
    def run(batches):
        carry = start(), method.build().init(start())
        return jax.lax.scan(lambda c, batch: (method.step(*c, batch), None), carry, batches)[0][0]

    members = np.array([[BATCH] * 3, [NAN_BATCH] * 3, [BATCH, BATCH / 2, -BATCH]])
    together = jax.jit(jax.vmap(run))(members)
    for index in (0, 2):
        member = [leaf[index] for leaf in jax.tree.leaves(together)]
        assert flat(member) == pytest.approx(flat(method.run(members[index])[0]), abs=1e-3)


@each(*DESCENDING)
@pytest.mark.parametrize("when", [0, 2])
def test_a_nan_batch_costs_that_step_and_no_more(method, when):
    before, earlier = method.run([BATCH] * when)
    params, state = method.run([BATCH] * when + [NAN_BATCH])
    assert np.array_equal(flat(params), flat(before))
    assert not optax.tree.get(state, "accepted")
    # A search's `value` is infinite until its first step.
    assert np.array_equal(np.isfinite(flat(state)), np.isfinite(flat(earlier)))
    for _ in range(4 - when):
        params, state = method.step(params, state, BATCH)
        assert np.isfinite(flat((params, state))).all()
    assert flat(params) == pytest.approx(flat(method.run([BATCH] * 4)[0]), abs=2e-3)


@each(*DESCENDING)
def test_a_new_batch_is_not_judged_by_the_loss_of_the_old_one(method):
    params, state = method.run([0 * BATCH] * 2)
    moved, _ = method.step(params, state, BATCH)
    assert LOSS(params, 0 * BATCH) < LOSS(moved, BATCH) < LOSS(params, BATCH)


@each(LOOKAHEAD, BOLD, GN, *DESCENDING, costly=True)
def test_value_and_grad_may_be_left_out_and_unknown_keywords_are_ignored(method, x64):
    optimizer, params = method.build(), start(float, float)
    state = optimizer.init(params)
    for batch in (BATCH.astype(float), -BATCH.astype(float)):
        grad = jax.grad(LOSS)(params, batch)
        updates, _ = optimizer.update(grad, state, params, value_fn=LOSS, batch=batch, epoch="one")
        moved = optax.apply_updates(params, updates)
        params, state = method.step(params, state, batch)
        assert flat(moved) == pytest.approx(flat(params), rel=1e-12)


@each()
def test_a_start_at_the_optimum_does_not_move(method):
    params = start() | {"kernel": jnp.array([1.0, 0, 0]), "bias": jnp.float32(-0.5)}
    moved, state = params, method.build().init(params)
    for _ in range(300):
        moved, state = method.step(moved, state, BATCH)
    assert np.array_equal(flat(moved), flat(params))
    assert np.isfinite(flat((params, state))).all()


@each(*DESCENDING)
def test_nothing_moves_past_convergence(method):
    params, state = method.run([BATCH] * 100)
    moved = params
    for _ in range(300):
        moved, state = method.step(moved, state, BATCH)
        assert np.array_equal(flat(moved), flat(params))
    assert np.isfinite(flat((params, state))).all()


def half_precision(method):
    return jnp.bfloat16 if "from_optax" in method.traits else jnp.float16, jnp.bfloat16


@each(thorough=True)
def test_types_are_kept(method):
    for x64, *dtypes in [(False, *half_precision(method)), (True, "f4", "f4"), (True, "f4", "f8")]:
        with jax.enable_x64(x64):
            optimizer, params = method.build(), start(*dtypes)
            state, grad = optimizer.init(params), jax.tree.map(jnp.ones_like, params)

            def update(grad, state, params, optimizer=optimizer):
                data = {"value": 1.0} if method.kind is RULE else {"batch": BATCH.astype(float)}
                return optimizer.update(grad, state, params, value_fn=LOSS, **data)

            assert types(jax.jit(update).eval_shape(grad, state, params)) == types((params, state))


@each(costly=True)
def test_half_precision_goes_downhill(method):
    params = start(*half_precision(method))
    path, state = train(LOSS, method.build(), params, 30, BATCH)
    assert LOSS(path[-1], BATCH) < LOSS(params, BATCH) / 4
    assert np.isfinite(flat((params, state))).all()


@each()
def test_a_fresh_state_shares_no_buffer(method):
    params = start()
    leaves = jax.tree.leaves((params, method.build().init(params)))
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)


@each(costly=True)
def test_a_fresh_state_can_be_donated(method):
    params = start()
    moved, _ = jax.jit(method.step, donate_argnums=(0, 1))(
        params, method.build().init(params), BATCH
    )
    assert params["kernel"].is_deleted()
    assert flat(moved) == pytest.approx(flat(method.run([BATCH])[0]))


def lowered(loss, method, params, batch):
    step = jax.jit(training_step(loss, method.build()))
    state = jax.eval_shape(method.build().init, params)
    export = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])
    return export(params, state, batch).mlir_module()


def check_full_precision(program):
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


@each(thorough=True)
def test_the_loss_is_traced_at_most_twice_and_lowers_for_accelerators(method):
    traces = []
    loss = ox.least_squares(lambda p, x: traces.append(None) or residual(p, x))
    check_full_precision(lowered(loss, method, start(), BATCH))
    assert 1 <= len(traces) <= 2


@each(GN, *DESCENDING, costly=True)
@pytest.mark.parametrize("count", [5, 3000], ids=["wide", "tall"])
def test_a_network_lowers_for_accelerators_with_full_precision(method, count):
    function, params, shapes = models.linen_mlp(np.float32)
    batch = random_tree([(count, *shape) for shape in shapes])
    check_full_precision(lowered(ox.least_squares(function), method, params, batch))


@each(without="dense", costly=True)
def test_memory_is_linear_in_the_weights_for_two_residuals(method):
    params = start() | {"kernel": jnp.zeros(8000)}
    program = lowered(LOSS, method, params, np.ones((2, 8000), "f"))
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", program)
    assert 8000 <= max(math.prod(map(int, shape.split("x"))) for shape in shapes) <= 32 * 8001


def through_flax(state, fresh, _):
    return serialization.from_bytes(fresh, serialization.to_bytes(state))


def through_orbax(state, fresh, folder):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", fresh)


@each()
@pytest.mark.parametrize("store", [through_flax, through_orbax])
def test_a_restored_run_goes_on_bit_for_bit(method, store, tmp_path):
    fresh = method.run([])
    resumed = store(method.run([BATCH] * 2), fresh, tmp_path)
    for _ in range(2):
        resumed = method.step(*resumed, BATCH)
    assert np.array_equal(flat(resumed), flat(method.run([BATCH] * 4)))


@pytest.mark.parametrize("name", METHODS)
def test_a_state_that_earlier_code_saved_goes_on_as_recorded(name):
    assert saved_state(name).exists(), "Write it with `python -m tests.fixtures`."
    method, saved = METHODS[name], serialization.msgpack_restore(saved_state(name).read_bytes())
    params, fresh = saved["params"], method.build().init(saved["params"])
    # Flax checks neither shapes nor types, and drops keys that the new state lacks.
    assert types(saved["state"]) == types(serialization.to_state_dict(fresh))
    state = serialization.from_state_dict(fresh, saved["state"])
    following, _ = method.step(params, state, saved["batch"])
    recorded = flat(saved["following"]) - flat(params)
    assert relative_error(flat(following) - flat(params), recorded) < 1e-3


BAD_WEIGHTS = {
    r"params\['f'\]` is a function.*Keep it out": {"f": lambda: 0},
    r"params\['n'\]` has type int.*Convert it": {"n": 1},
    r"params\['z'\]` is complex.*two leaves": {"z": 0j},
}


@each()
def test_bad_weights_are_named(method):
    for message, params in BAD_WEIGHTS.items():
        with pytest.raises(TypeError, match=message):
            method.build().init(params)


@each()
def test_a_bad_batch_is_named(method):
    with pytest.raises(ValueError, match=r"`batch\[0\]` has 12, `batch\[1\]` has 5"):
        method.run([(BATCH, BATCH[:5])])
    with pytest.raises(ValueError, match="`batch` is empty"):
        method.run([BATCH[:0]])


@each()
def test_a_negative_setting_is_named(method):
    signature = inspect.signature(method.factory)
    given = signature.bind(*method.arguments, **method.keywords).arguments
    names = signature.parameters.keys() & {
        *("learning_rate", "damping", "initial_damping", "powell_restart"),
        *("max_size", "memory_size", "max_products", "cg_steps"),
    }
    assert names or method.factory in (ox.one_step_secant, ox.kronecker_lbfgs)
    for name in names:
        with pytest.raises(ValueError, match=f"`{name}` must be in"):
            method.factory(**given | {name: -1})


@each(LOOKAHEAD, BOLD, SEARCH, LM, GN)
def test_a_missing_value_fn_is_named(method):
    with pytest.raises(TypeError, match=r"`value_fn` is None.*value_fn=loss"):
        method.build().update(start(), method.build().init(start()), start())
