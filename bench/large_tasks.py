"""Networks of the sizes that users train, in float32, each with its error on unseen points.

The last three were made up after our defaults had been chosen on the rest.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import equations
from bench.tasks import Layers, Task, network, random_layers, regression

_TEST_ROWS, _POINTS, _EDGE_POINTS = 5000, 32_768, 2048

type Function = Callable[[Layers, Any], jax.Array]


def _error(predict: Function, inputs: Any, known: Any) -> Callable[[Layers], jax.Array]:
    predict_all = jax.jit(jax.vmap(predict, (None, 0)))
    return lambda w: jnp.linalg.norm(predict_all(w, inputs) - known) / np.linalg.norm(known)


def _surrogate(
    x: np.ndarray, y: np.ndarray, hidden: Sequence[int], seed: int, activation: str = "tanh"
) -> Task:
    task = regression(x[_TEST_ROWS:], y[_TEST_ROWS:], hidden, seed, activation=activation)
    predict = functools.partial(network, activation=activation)
    return dataclasses.replace(task, error=_error(predict, x[:_TEST_ROWS], y[:_TEST_ROWS]))


def _inputs(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, (_TEST_ROWS + rows, columns))


def one_output(seed: int) -> Task:
    a, b, c, d = (x := _inputs(100_000, 4)).T[..., None]
    return _surrogate(x, np.sin(3 * a * b) * np.exp(c) + np.tanh(4 * a * d), [30, 30], seed)


def sixteen_outputs(seed: int) -> Task:
    (a, b, c, d, e, f), t = (x := _inputs(50_000, 6)).T[..., None], np.linspace(0, 1, 16)
    wave = np.exp(-(1 + a) * t) * np.cos((6 + 3 * b) * t + c) * (1 + d / 2)
    return _surrogate(x, wave + e * np.tanh(5 * (t - 0.5 - 0.3 * f)), [64, 64, 64], seed)


def fifty_outputs(seed: int) -> Task:
    (a, b, c, d, e), t = (x := _inputs(5000, 5)).T[..., None], np.linspace(0, 1, 50)
    wave = np.sin((4 + 2 * a) * t + b) / (1 + (1.5 + c) * t**2)
    return _surrogate(x, wave + d * np.exp(-20 * (t - 0.5 - 0.3 * e) ** 2), [128, 128], seed)


def operator(seed: int) -> Task:
    """A DeepONet from a conductivity `exp(g)` to the temperature of a rod with ends at 0 and 1."""
    x, waves = np.linspace(0, 1, 64), np.arange(1, 9)
    g = (_inputs(4000, 8) / waves) @ np.cos(np.pi * waves[:, None] * x)
    resistance = np.cumsum(np.exp(-g), axis=1)
    sensors, known = g[:, ::2].astype("f"), (resistance / resistance[:, -1:]).astype("f")

    def predict(layers: Layers, sensors: jax.Array) -> jax.Array:
        trunk = network(layers[3:], jnp.linspace(-2, 2, 64)[:, None])
        return trunk @ network(layers[:3], sensors) / 8

    sizes = [128, 128, 64]
    return Task(
        random_layers([32, *sizes], seed, "f") + random_layers([1, *sizes], seed + 1, "f"),
        {"data": lambda layers, row: predict(layers, row[0]) - row[1]},
        {"data": (sensors[_TEST_ROWS:], known[_TEST_ROWS:])},
        error=_error(predict, sensors[:_TEST_ROWS], known[:_TEST_ROWS]),
    )


def _points(seed: int, count: int, low: Sequence[float], high: Sequence[float]) -> np.ndarray:
    return np.random.default_rng(seed).uniform(low, high, (count, 2)).astype("f")


def _slopes(function: Callable[[jax.Array], jax.Array], point: jax.Array, axis: int) -> Any:
    """The value, and the first and second derivatives along one axis."""

    def first(at: jax.Array) -> Any:
        return jax.jvp(function, (at,), (jnp.eye(2)[axis],))

    (value, slope), (_, second) = jax.jvp(first, (point,), (jnp.eye(2)[axis],))
    return value, slope, second


def _reaction(u: Function, diffusivity: float, source: Any, weight: float) -> Function:
    """Of `u_t = diffusivity · u_xx + source(u)`, at a point `(t, x)`."""

    def residual(layers: Layers, point: jax.Array) -> jax.Array:
        value, u_t, _ = _slopes(lambda at: u(layers, at), point, 0)
        *_, u_xx = _slopes(lambda at: u(layers, at), point, 1)
        return weight * (u_t - diffusivity * u_xx - source(value))

    return residual


def wide_allen_cahn(seed: int) -> Task:
    """The equation of `bench/equations.py`, on Fourier features and three layers of 128."""
    equation = equations.EQUATIONS["Allen-Cahn"]
    frequencies = 1.5 * np.random.default_rng(0).normal(size=(3, 32)).astype("f")

    def u(layers: Layers, point: jax.Array) -> jax.Array:
        t, x = point
        phases = jnp.stack([t, jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x)]) @ frequencies
        return network(layers, jnp.hstack([jnp.cos(phases), jnp.sin(phases)]))[0]

    t, x = np.meshgrid(np.linspace(0, 1, 101), np.arange(-128, 128) / 128, indexing="ij")
    known = equations.reference(equation, 2048, 2000).ravel()
    return Task(
        random_layers([64, 128, 128, 128, 1], seed, "f"),
        {
            "inside": _reaction(u, equation.factor, equation.source, 0.025),
            "start": lambda layers, point: u(layers, point) - equation.start(jnp, point[1]),
        },
        {
            "inside": _points(seed, _POINTS, [0, -1], [1, 1]),
            "start": _points(seed, _EDGE_POINTS, [0, -1], [0, 1]),
        },
        error=_error(u, np.stack([t.ravel(), x.ravel()], axis=1), known),
    )


def _edge(seed: int, sides: Sequence[tuple[int, float]], low: Any, high: Any) -> np.ndarray:
    """Points on the sides `(axis, place)` of a rectangle, in turn."""
    points = _points(seed + 1, _EDGE_POINTS, low, high)
    for first, (axis, place) in enumerate(sides):
        points[first :: len(sides), axis] = place
    return points


def front(seed: int) -> Task:
    """Ablowitz and Zeppetella's wave of Fisher's equation. `u = 0` and `u = 1` solve it as well."""
    rate, diffusivity, corners = 25.0, 0.02, ([0, -1], [1, 1])

    def exact(point: Any) -> jax.Array:
        phase = (rate / 6 / diffusivity) ** 0.5 * (point[1] + 0.7) - 5 * rate / 6 * point[0]
        return jax.nn.sigmoid(-phase) ** 2

    def u(layers: Layers, point: jax.Array) -> jax.Array:
        return network(layers, point * jnp.array([2, 1]) - jnp.array([1, 0]))[0]

    tests = _points(99, _TEST_ROWS, *corners)
    return Task(
        random_layers([2, 64, 64, 64, 1], seed, "f"),
        {
            "inside": _reaction(u, diffusivity, lambda u: rate * u * (1 - u), 0.01),
            "edge": lambda layers, point: u(layers, point) - exact(point),
        },
        {
            "inside": _points(seed, _POINTS, *corners),
            "edge": _edge(seed, [(0, 0), (1, -1), (1, 1)], *corners),
        },
        error=_error(u, tests, jax.vmap(exact)(tests)),
    )


def kovasznay(seed: int) -> Task:
    """Steady flow behind a grid at a Reynolds number of 40. The outputs are `(u, v, p)`."""
    viscosity, corners = 1 / 40, ([-0.5, -0.5], [1, 1.5])
    decay = 20 - (400 + 4 * np.pi**2) ** 0.5

    def exact(point: Any) -> jax.Array:
        size, angle = jnp.exp(decay * point[0]), 2 * jnp.pi * point[1]
        across = decay / (2 * jnp.pi) * size * jnp.sin(angle)
        return jnp.stack([1 - size * jnp.cos(angle), across, (1 - size**2) / 2])

    def balances(layers: Layers, point: jax.Array) -> jax.Array:
        flow, by_x, by_xx = _slopes(lambda at: network(layers, at), point, 0)
        _, by_y, by_yy = _slopes(lambda at: network(layers, at), point, 1)
        transport = flow[0] * by_x + flow[1] * by_y - viscosity * (by_xx + by_yy)
        momentum = transport[:2] + jnp.stack([by_x[2], by_y[2]])
        return jnp.append(momentum, by_x[0] + by_y[1]) / 4

    tests = _points(99, _TEST_ROWS, *corners)
    return Task(
        random_layers([2, 50, 50, 50, 3], seed, "f"),
        {"inside": balances, "edge": lambda layers, point: network(layers, point) - exact(point)},
        {
            "inside": _points(seed, _POINTS, *corners),
            "edge": _edge(seed, [(0, -0.5), (0, 1), (1, -0.5), (1, 1.5)], *corners),
        },
        error=_error(network, tests, jax.vmap(exact)(tests)),
    )


def borehole(seed: int) -> Task:
    """The flow of water between two aquifers, in logarithms and as it is, on a GELU network."""
    x = _inputs(30_000, 6)
    radius, reach, upper, head, length, conductivity = (
        middle * (1 + spread * column)
        for middle, spread, column in zip(
            [0.1, 2e4, 9e4, 290, 1400, 1.1e4], [0.5, 0.99, 0.3, 0.4, 0.2, 0.1], x.T, strict=True
        )
    )
    log = np.log(reach / radius)
    flow = upper * head / (log * (1 + upper / 90) + 2 * length * upper / (radius**2 * conductivity))
    y = np.stack([flow, np.log(flow)], axis=1)
    return _surrogate(x, (y - y.mean(axis=0)) / y.std(axis=0), [96, 96], seed, "gelu")


def ripples(seed: int) -> Task:
    """The interference of three sources in a plane, on a network of sines."""
    x = 4 * _inputs(40_000, 2)
    distances = np.linalg.norm(x[:, None] - np.array([[5, 0], [-3, 5], [-2, -6]]), axis=2)
    y = np.sum(np.cos(3 * distances) / distances**0.5, axis=1, keepdims=True)
    return _surrogate(x, y, [48, 48, 48], seed, "sin")


def convection(seed: int) -> Task:
    """`u_t + 6 u_x = 0` from a periodic bump. Networks tend to fade to a constant."""
    corners = [0, -1], [1, 1]

    def exact(point: Any) -> jax.Array:
        return jnp.exp(jnp.sin(jnp.pi * (point[1] - 6 * point[0]))) - 1

    def u(layers: Layers, point: jax.Array) -> jax.Array:
        return equations.solution(layers, *point)

    def transport(layers: Layers, point: jax.Array) -> jax.Array:
        return jax.jvp(lambda at: u(layers, at), (point,), (jnp.array([1.0, 6.0]),))[1] / 20

    tests = _points(99, _TEST_ROWS, *corners)
    return Task(
        random_layers([3, 64, 64, 64, 1], seed, "f"),
        {"inside": transport, "start": lambda layers, point: u(layers, point) - exact(point)},
        {"inside": _points(seed, _POINTS, *corners), "start": _edge(seed, [(0, 0)], *corners)},
        error=_error(u, tests, jax.vmap(exact)(tests)),
    )
