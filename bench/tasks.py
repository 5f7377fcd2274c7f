"""Networks and what they are trained on. Every solver gets the same arrays."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.data import data_path

Layers = list[tuple[Any, Any]]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sin": jnp.sin,
}


@dataclasses.dataclass(frozen=True)
class Task:
    """The loss is the mean square of the residuals of all terms together."""

    params: Layers
    functions: dict[str, Callable[[Layers, Any], jax.Array]]
    batch: dict[str, Any]
    target: float = 0.0
    activation: str = "tanh"
    is_classification: bool = False  # Then the one residual is the root of the cross-entropy.
    error: Callable[[Layers], jax.Array] | None = None  # Against a known solution.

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
        if self.is_classification:
            inputs, labels = batch["data"]
            return jnp.mean(cross_entropy(network(params, inputs, self.activation), labels))
        return jnp.mean(self.residuals(params, batch) ** 2)

    def split(self) -> list["Task"]:
        """The same task on four fifths of its rows, and on the rest."""
        order = np.random.default_rng(0).permutation(len(self.batch["data"][0]))
        return [
            dataclasses.replace(self, batch=jax.tree.map(operator.itemgetter(rows), self.batch))
            for rows in np.split(order, [len(order) * 4 // 5])
        ]


cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def network(layers: Layers, x: jax.Array, activation: str = "tanh") -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = ACTIVATIONS[activation](x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def random_layers(sizes: Sequence[int], seed: int, dtype: Any) -> Layers:
    rng = np.random.default_rng(seed)
    return [
        (jnp.asarray(rng.normal(size=(m, n)) / m**0.5, dtype), jnp.zeros(n, dtype))
        for m, n in itertools.pairwise(sizes)
    ]


def regression(
    x: Any, y: Any, hidden: Sequence[int], seed: int, target: float = 0.0, activation: str = "tanh"
) -> Task:
    def error(layers: Layers, example: Any) -> jax.Array:
        return network(layers, example[0], activation) - example[1]

    params = random_layers([x.shape[1], *hidden, y.shape[1]], seed, np.float32)
    data = jnp.asarray(x, np.float32), jnp.asarray(y, np.float32)
    return Task(params, {"data": error}, {"data": data}, target, activation)


def classification(
    x: Any, labels: Any, hidden: Sequence[int], seed: int, target: float, activation: str = "tanh"
) -> Task:
    def root(layers: Layers, example: Any) -> jax.Array:
        return jnp.sqrt(cross_entropy(network(layers, example[0], activation), example[1]) + 1e-12)

    params = random_layers([x.shape[1], *hidden, int(labels.max()) + 1], seed, np.float32)
    data = jnp.asarray(x, np.float32), jnp.asarray(labels, np.int32)
    return Task(params, {"data": root}, {"data": data}, target, activation, is_classification=True)


def synthetic(examples: int, hidden: Sequence[int], seed: int) -> Task:
    x = np.random.default_rng(seed).standard_normal((examples, 8), np.float32)
    return regression(x, np.sin(x.sum(axis=1, keepdims=True)), hidden, seed)


def sinc(seed: int) -> Task:
    x = np.linspace(-1, 1, 20_000)[:, None]
    return regression(x, np.sinc(10 * x), [20], seed, 1e-4)


def read_table(name: str) -> list[np.ndarray]:
    """The inputs and the targets."""
    rows = np.loadtxt(data_path(f"tabular/{name}.csv"), delimiter=",", skiprows=1)
    return np.split(rows, [-2 if name == "energy" else -1], axis=1)


def _standardised(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
    return (rows - like.mean(axis=0)) / like.std(axis=0)


def table(name: str, hidden: Sequence[int], target: float, seed: int) -> Task:
    x, y = (_standardised(part[:8000], part[:8000]) for part in read_table(name))
    return regression(x, y, hidden, seed, target)


def pendigits_rows(test: bool) -> tuple[jax.Array, jax.Array]:
    """The published test set or training set."""
    (x, y), rows = read_table("pendigits"), slice(7494, None) if test else slice(7494)
    inputs = _standardised(x[rows], like=x[:7494])
    return jnp.asarray(inputs, np.float32), jnp.asarray(y[rows, 0], np.int32)


def pendigits(target: float, seed: int) -> Task:
    return classification(*pendigits_rows(test=False), [32], seed, target)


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


def burgers(target: float, seed: int) -> Task:
    """`u_t + u u_x = (0.01/π) u_xx` from `u = −sin(πx)`, with `u = 0` at the walls. Sets x64."""
    jax.config.update("jax_enable_x64", True)

    def equation(layers: Layers, point: jax.Array) -> jax.Array:
        def along(axis: int, function: Any) -> Any:
            return lambda at: jax.jvp(function, (at,), (jnp.eye(2)[axis],))

        u = functools.partial(network, layers)
        (value, u_x), (_, u_xx) = along(0, along(0, u))(point)
        return along(1, u)(point)[1] + value * u_x - 0.01 / jnp.pi * u_xx

    def edge(layers: Layers, point: jax.Array) -> jax.Array:
        return network(layers, point) + jnp.sin(jnp.pi * point[0])

    def error(layers: Layers) -> jax.Array:
        known = np.load(data_path("pinn/burgers.npz"))
        grid = np.stack(np.meshgrid(known["x"], known["t"], indexing="ij"), axis=-1)
        gap = network(layers, jnp.asarray(grid))[..., 0] - known["u"]
        return jnp.linalg.norm(gap) / np.linalg.norm(known["u"])

    rng = np.random.default_rng(seed)
    inside, border = (rng.uniform([-1, 0], [1, 1], (count, 2)) for count in (3000, 400))
    # A third of the points are near the shock, which uniform ones would miss.
    inside[:1000, 0] = rng.laplace(scale=0.02, size=1000)
    border[:200, 1], border[200:, 0] = 0, np.repeat([-1, 1], 100)
    return Task(
        random_layers([2, 20, 20, 20, 20, 1], seed, np.float64),
        {"inside": equation, "edge": edge},
        {"inside": jnp.asarray(inside), "edge": jnp.asarray(border)},
        target,
        error=error,
    )
