"""Fewer residuals that have, on average, the same `JᵀJ`."""

import jax
import jax.numpy as jnp

from optax_ext.checks import PyTree
from optax_ext.objectives.examples import Term, map_examples
from optax_ext.vectors import dot


def sketched(term: Term, width: int, rows: int, key: jax.Array) -> Term:
    """Deals the examples into buckets. Each is one residual: the sum of its own, with random signs.

    The Jacobian of all buckets then costs about one gradient, however many examples there are.
    """
    depth, (order_key, sign_key) = -(-term.count // rows), jax.random.split(key)
    places = jax.random.permutation(order_key, rows * depth).reshape(rows, depth)
    signs = jax.random.rademacher(sign_key, (rows, depth, width), jnp.int8)
    signs *= (places < term.count)[..., None]
    buckets = jax.tree.map(lambda leaf: leaf[places % term.count], term.examples)

    def signed_sum(params: PyTree, bucket: tuple[PyTree, jax.Array]) -> jax.Array:
        examples, signs = bucket
        residuals = map_examples(lambda x: term.example_residuals(params, x), examples, depth)
        return dot(signs, residuals)[None]

    return Term(signed_sum, (buckets, signs), rows, term.weight * rows / (term.count * width))
