"""Tasks made up after tuning, with other sizes, activations and numbers of outputs.

Only `spirals` has led to a change in the library, that to the rounding of the cross-entropy.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.tasks import Layers, Task, classification, network, random_layers, regression


def arm(target: float, seed: int) -> Task:
    """From the angles of a planar arm with four links to the place and the tilt of its hand."""
    angles = np.random.default_rng(0).uniform(-1.5, 1.5, (3000, 4))
    headings, lengths = np.cumsum(angles, axis=1), np.array([1.0, 0.8, 0.6, 0.4])
    hand = [np.cos(headings) @ lengths, np.sin(headings) @ lengths, np.sin(headings[:, -1])]
    return regression(angles, np.stack(hand, axis=1), [40, 40], seed, target, "gelu")


def spirals(target: float, seed: int) -> Task:
    """Five spirals whose noise makes them overlap."""
    rng = np.random.default_rng(0)
    labels, radii = rng.integers(5, size=2500), rng.uniform(0.2, 2, 2500)
    angles = 3 * radii + 2 * np.pi * labels / 5 + rng.normal(0, 0.3, 2500)
    points = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return classification(points, labels, [24, 24, 24], seed, target, "silu")


def shells(target: float, seed: int) -> Task:
    """Four nested shells of a six-dimensional ellipsoid, with as many points in each."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(4000, 6))
    radii = np.linalg.norm(points @ rng.normal(size=(6, 6)), axis=1)
    labels = np.searchsorted(np.quantile(radii, [0.25, 0.5, 0.75]), radii)
    return classification(points, labels, [48, 20], seed, target, "gelu")


def pendulum(target: float, seed: int) -> Task:
    """`θ' = ω` and `ω' = −sin θ − ω / 10` up to time 12, from `θ = 2` at rest. Switches on x64."""
    jax.config.update("jax_enable_x64", True)

    def state(layers: Layers, time: Any) -> jax.Array:
        return network(layers, (time - 6) / 3, "sin")

    def equation(layers: Layers, time: jax.Array) -> jax.Array:
        (angle, speed), rates = jax.jvp(lambda t: state(layers, t), (time,), (jnp.ones(1),))
        return rates - jnp.stack([speed, -jnp.sin(angle) - speed / 10])

    def start(layers: Layers, time: jax.Array) -> jax.Array:
        return 10 * (state(layers, time) - jnp.array([2.0, 0.0]))

    batch = {"inside": jnp.linspace(0, 12, 600)[:, None], "start": jnp.zeros((1, 1))}
    params = random_layers([1, 18, 18, 2], seed, np.float64)
    return Task(params, {"inside": equation, "start": start}, batch, target)
