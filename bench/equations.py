"""The true error of physics-informed networks after three minutes, compiling included."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext as ox
from bench.runner import Figures, Suite
from bench.tasks import Layers, network, random_layers

_SECONDS = 180
_POINTS, _STARTING_POINTS = 6144, 512
_GRID = 256, 100  # In x, and steps in t.


class Equation(NamedTuple):
    """`u_t = factor · ∂ₓⁿu − flow · u u_x + source(u)` on a periodic x in [−1, 1], up to t = 1."""

    start: Callable[[Any, Any], Any]  # Of NumPy or `jnp`, and x.
    order: int
    factor: float
    flow: float
    source: Callable[[Any], Any] = lambda u: 0 * u


EQUATIONS = {
    "Burgers": Equation(lambda xp, x: -xp.sin(np.pi * x), 2, 0.01 / np.pi, 1),
    "KdV": Equation(lambda xp, x: xp.cos(np.pi * x), 3, -(0.022**2), 1),
    "Allen-Cahn": Equation(
        lambda xp, x: x**2 * xp.cos(np.pi * x), 2, 1e-4, 0, lambda u: 5 * u - 5 * u**3
    ),
}


def reference(equation: Equation, size: int, steps: int) -> np.ndarray:
    """On the grid, by Fourier modes and Cox and Matthews' exponential Runge-Kutta method."""
    slope = 1j * np.pi * np.arange(size // 2 + 1)
    h, z = 1 / steps, equation.factor * slope**equation.order / steps
    # Means over a circle around each z avoid the cancellation of these quotients near zero.
    c = z[:, None] + np.exp(2j * np.pi * (np.arange(32) + 0.5) / 32)
    half, first, middle, last = h * np.mean(
        [
            np.expm1(c / 2) / c,
            (np.exp(c) * (4 - 3 * c + c**2) - 4 - c) / c**3,
            (np.exp(c) * (c - 2) + 2 + c) / c**3,
            (np.exp(c) * (4 - c) - 4 - 3 * c - c**2) / c**3,
        ],
        axis=2,
    )

    def rest(modes: np.ndarray) -> np.ndarray:
        u = np.fft.irfft(modes)
        return np.fft.rfft(equation.source(u)) - equation.flow * slope * np.fft.rfft(u**2 / 2)

    modes = np.fft.rfft(equation.start(np, np.linspace(-1, 1, size, endpoint=False)))
    decay, rows = np.exp(z / 2), []
    for step in range(steps + 1):
        if step % (steps // _GRID[1]) == 0:
            rows.append(np.fft.irfft(modes)[:: size // _GRID[0]])
        now = rest(modes)
        ahead = decay * modes + half * now
        again = rest(decay * modes + half * (then := rest(ahead)))
        end = rest(decay * ahead + half * (2 * again - now))
        modes = decay**2 * modes + first * now + 2 * middle * (then + again) + last * end
    return np.array(rows)


def solution(layers: Layers, t: jax.Array, x: jax.Array) -> jax.Array:
    return network(layers, jnp.stack([2 * t - 1, jnp.cos(jnp.pi * x), jnp.sin(jnp.pi * x)]))[0]


def loss_of(equation: Equation) -> Any:
    def residual(layers: Layers, point: jax.Array) -> jax.Array:
        def slopes(
            function: Callable[[jax.Array], list[jax.Array]], x: jax.Array
        ) -> list[jax.Array]:
            values, changes = jax.jvp(function, (x,), (1.0,))
            return [*values, changes[-1]]

        t, x = point
        in_x: Any = lambda x: [solution(layers, t, x)]  # noqa: E731
        for _ in range(equation.order):
            in_x = functools.partial(slopes, in_x)
        u, u_x, *_, highest = in_x(x)
        _, u_t = jax.jvp(lambda t: solution(layers, t, x), (t,), (1.0,))
        return u_t + equation.flow * u * u_x - equation.factor * highest - equation.source(u)

    def start(layers: Layers, x: jax.Array) -> jax.Array:
        return solution(layers, jnp.zeros_like(x), x) - equation.start(jnp, x)

    return ox.least_squares({"equation": residual, "start": start}, weights={"equation": 0.01})


def draw(key: jax.Array, count: int = _POINTS) -> dict[str, jax.Array]:
    return {"equation": jax.random.uniform(key, (count, 2), minval=jnp.array([0, -1]))}


def error(layers: Layers, known: np.ndarray) -> float:
    t, x = np.linspace(0, 1, _GRID[1] + 1), np.linspace(-1, 1, _GRID[0], endpoint=False)
    on_grid = jax.vmap(jax.vmap(solution, (None, None, 0)), (None, 0, None))
    return float(np.linalg.norm(jax.jit(on_grid)(layers, t, x) - known) / np.linalg.norm(known))


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    jax.config.update("jax_enable_x64", True)
    equation, key = EQUATIONS[case], jax.random.key(seed)
    loss, layers = loss_of(equation), random_layers([3, 20, 20, 20, 20, 1], seed, np.float64)
    batch = draw(key) | {"start": np.linspace(-1, 1, _STARTING_POINTS, endpoint=False)}
    options: dict[str, Any] = {}
    if name == "ox adaptive points":
        options = {"resample": ox.adaptive_points(loss, draw), "resample_every": 1, "key": key}
    started = time.perf_counter()
    result = ox.minimize(
        loss,
        layers,
        batch=batch,
        max_steps=10**9,
        callback=lambda _: time.perf_counter() - started > _SECONDS,
        **options,
    )
    known, coarser = reference(equation, 8192, 20_000), reference(equation, 4096, 10_000)
    return {
        "steps": result.steps,
        "error": error(result.params, known),
        "refinement": np.linalg.norm(known - coarser) / np.linalg.norm(known),
    }


SUITE = Suite(
    cases=list(EQUATIONS),
    solvers=lambda case: ["ox adaptive points", "ox fixed points"],
    measure=measure,
    columns={
        "steps": ("Steps", "{:,.0f}".format),
        "error": ("Relative L2 error", "{:.1e}".format),
        "refinement": ("The reference's change on refinement", "{:.0e}".format),
    },
    limit=lambda case: 2 * _SECONDS,
)
