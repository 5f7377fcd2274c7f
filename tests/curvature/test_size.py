"""Memory and the size of the program stay in proportion to the job."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext import vectors
from optax_ext.curvature.jacobian import Linearization
from optax_ext.curvature.wide import gram_matrix
from optax_ext.jaxprs import equations, fingerprint
from tests.helpers import doubled, random_tree, relative_error, training_step


def layers(*widths):
    return random_tree([[(m, n), (n,)] for m, n in itertools.pairwise(widths)], scale=0.4)


def network(params, x):
    for kernel, bias in params[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    return x @ params[-1][0] + params[-1][1]


def scratch_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("last", [jnp.positive, doubled], ids=["plain", "custom_vjp"])
def test_one_example_with_many_residuals_takes_about_its_jacobian(last):
    params, x = layers(1, 64, 1), jax.ShapeDtypeStruct((1, 100_000, 1), jnp.float32)
    loss, optimizer = ox.least_squares(lambda p, x: last(network(p, x))), ox.gauss_newton()
    needed = scratch_bytes(training_step(loss, optimizer), params, optimizer.init(params), x)
    assert needed < 4 * (4 * 100_000 * 193)


def gram_and_jacobian(loss, params, batch, is_checked=True):
    terms = list(loss.bind(batch).values())
    linear, rows = Linearization(terms, params, "auto"), [t.count * t.width(params) for t in terms]
    matrix = gram_matrix(linear.blocks_at(params), rows, linear.dtype)
    if not is_checked:
        return matrix
    blocks = jax.tree.leaves(jax.jacrev(linear.residuals_at)(params))
    return matrix, jnp.hstack([block.reshape(len(matrix), -1) for block in blocks])


def check_gram(loss, params, batch):
    matrix, jacobian = jax.jit(functools.partial(gram_and_jacobian, loss))(params, batch)
    assert relative_error(np.triu(matrix), np.triu(jacobian @ jacobian.T)) < 1e-5


def test_terms_of_mixed_kinds_have_the_gram_matrix_of_their_rows():
    functions = {
        "a": network,
        "b": lambda p, x: network(p, x) * network(p, 2 * x),
        "c": lambda p, x: network(p[:2], x)[:2],
        "d": lambda p, x: network(p, -x) * jnp.sum(p[0][0] ** 2),
        "e": lambda p, x: network(p, x**2),
        "f": lambda p, x: network(p[:2], -x)[:1],
        "g": lambda p, x: network(p, x) - p[1][1],
    }
    batch = random_tree({key: (2 + index % 2, 2) for index, key in enumerate(functions)})
    check_gram(ox.least_squares(functions), layers(2, 6, 6, 1), batch)


def count_products(function, *arguments):
    inside = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return sum(eqn.primitive.name == "dot_general" for eqn in inside)


def test_the_gram_matrix_has_no_code_for_each_pair_of_terms():
    def products(count):
        loss, batch = (
            ox.least_squares(dict.fromkeys(range(count), network)),
            dict.fromkeys(range(count), np.ones((2, 2), "f")),
        )
        return count_products(
            lambda p: gram_and_jacobian(loss, p, batch, False), layers(2, 8, 8, 1)
        )

    assert products(16) <= 2 * products(8)


def test_the_gram_matrix_of_a_deep_network_is_added_up_layer_by_layer():
    loss, params = ox.least_squares(network), layers(2, *[4] * 20, 1)
    check_gram(loss, params, random_tree((5, 2)))
    many = jax.ShapeDtypeStruct((500, 2), jnp.float32)
    gram = functools.partial(gram_and_jacobian, loss, is_checked=False)
    assert scratch_bytes(gram, params, many) < 8 * (4 * 500**2)


def distinct_kernels(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile().as_text()
    bodies = re.findall(r"^%\S*computation\S* \(.*?\{\n(.*?)^\}", program, re.DOTALL | re.MULTILINE)
    return len({re.sub(r"%[\w.\-]+|, metadata=.*", "", body) for body in bodies})


def doubled_leaves(vector, like):
    return [2 * leaf for leaf in vectors.unflatten(vector, like)]


def test_leaves_of_one_shape_share_their_kernels():
    like = random_tree([(30, 30), (7,)] * 50)
    assert 2 <= distinct_kernels(doubled_leaves, np.zeros(45_350, "f"), like) <= 6
    assert distinct_kernels(lambda tree: vectors.flatten([2 * x for x in tree]), like) <= 8


def test_many_leaves_are_joined_and_split_under_every_transformation():
    like = random_tree([(40, 40), (7,)] * 25)
    vector = np.concatenate([np.ravel(leaf) for leaf in like])

    def round_trip(vector):
        return vectors.flatten(doubled_leaves(vector, like))

    assert np.array_equal(jax.jit(vectors.flatten)(like), vector)
    assert np.array_equal(jax.jit(round_trip)(vector), 2 * vector)
    assert np.array_equal(jax.jit(jax.vmap(round_trip))(vector[None])[0], 2 * vector)
    assert np.all(jax.jit(jax.grad(lambda x: round_trip(x).sum()))(vector) == 2)
    assert np.all(jax.linear_transpose(jax.jit(round_trip), vector)(vector)[0] == 2 * vector)


def test_each_trace_of_many_leaves_is_the_same_program():
    like, vector = random_tree([(40, 40)] * 25), np.zeros(40_000, "f")

    def trace():
        return jax.make_jaxpr(lambda x: vectors.flatten(doubled_leaves(x, like)))(vector).jaxpr

    assert fingerprint(trace()) == fingerprint(trace())
