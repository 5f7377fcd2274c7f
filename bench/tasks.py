"""Tanh networks and what they are trained on. Every solver gets the same arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.data import data_path

Layers = list[tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Task:
    """The loss is the mean square of the residuals of all terms together."""

    params: Layers
    functions: dict[str, Callable[[Layers, Any], jax.Array]]
    batch: dict[str, Any]
    target: float = 0.0

    def residuals(self, params: Layers, batch: dict[str, Any]) -> jax.Array:
        parts = [jax.vmap(f, (None, 0))(params, batch[key]) for key, f in self.functions.items()]
        return jnp.concatenate([part.ravel() for part in parts])

    def jacobian(self, params: Layers, batch: dict[str, Any]) -> jax.Array:
        """Of `residuals` by the flat weights, one example at a time, for peers that take one."""

        def rows(key: str) -> jax.Array:
            function = jax.jacrev(lambda p, example: self.functions[key](p, example).ravel())
            leaves = jax.tree.leaves(jax.vmap(function, (None, 0))(params, batch[key]))
            return jnp.hstack([leaf.reshape(leaf.shape[0] * leaf.shape[1], -1) for leaf in leaves])

        return jnp.vstack([rows(key) for key in self.functions])

    def loss(self, params: Layers, batch: dict[str, Any]) -> jax.Array:
        return jnp.mean(self.residuals(params, batch) ** 2)


def network(layers: Layers, x: jax.Array) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def random_layers(sizes: Sequence[int], seed: int, dtype: Any) -> Layers:
    rng = np.random.default_rng(seed)
    return [
        (jnp.asarray(rng.normal(size=(m, n)) / m**0.5, dtype), jnp.zeros(n, dtype))
        for m, n in itertools.pairwise(sizes)
    ]


def regression(x: Any, y: Any, hidden: Sequence[int], seed: int, target: float = 0.0) -> Task:
    def error(layers: Layers, example: Any) -> jax.Array:
        return network(layers, example[0]) - example[1]

    params = random_layers([x.shape[1], *hidden, y.shape[1]], seed, np.float32)
    data = jnp.asarray(x, np.float32), jnp.asarray(y, np.float32)
    return Task(params, {"data": error}, {"data": data}, target)


def synthetic(examples: int, hidden: Sequence[int], seed: int) -> Task:
    x = np.random.default_rng(seed).standard_normal((examples, 8), np.float32)
    return regression(x, np.sin(x.sum(axis=1, keepdims=True)), hidden, seed)


def sinc(seed: int) -> Task:
    x = np.linspace(-1, 1, 20_000)[:, None]
    return regression(x, np.sinc(10 * x), [20], seed, 1e-4)


def table(name: str, hidden: Sequence[int], target: float, seed: int) -> Task:
    rows = np.loadtxt(data_path(f"tabular/{name}.csv"), delimiter=",", skiprows=1, max_rows=8000)
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    return regression(rows[:, :-1], rows[:, -1:], hidden, seed, target)


def poisson(hidden: Sequence[int], target: float, seed: int) -> Task:
    """`Δu = −2π² sin(πx) sin(πy)` on the unit square, with `u = 0` on its edge. Switches on x64."""
    jax.config.update("jax_enable_x64", True)

    def equation(layers: Layers, point: jax.Array) -> jax.Array:
        laplacian = jnp.trace(jax.hessian(lambda x: network(layers, x)[0])(point))
        return laplacian + 2 * jnp.pi**2 * jnp.prod(jnp.sin(jnp.pi * point))

    rng = np.random.default_rng(seed)
    inside, edge = rng.uniform(size=(1000, 2)), rng.uniform(size=(200, 2))
    edge[np.arange(200), np.arange(200) % 2] = np.arange(200) // 100
    return Task(
        random_layers([2, *hidden, 1], seed, np.float64),
        {"inside": equation, "edge": lambda layers, point: 2 * network(layers, point)},
        {"inside": jnp.asarray(inside), "edge": jnp.asarray(edge)},
        target,
    )
