"""The error on unseen points after 15 seconds on 100,000 rows, without compiling."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox
from bench.runner import Figures, Suite
from bench.tasks import network, random_layers

_ROWS, _TEST_ROWS, _SECONDS = 100_000, 5000, 15

SOLVERS: dict[str, dict[str, Any]] = {
    "ox default": {},
    "ox LM": {"optimizer": ox.levenberg_marquardt()},
    "ox sketched LM": {"optimizer": ox.levenberg_marquardt(sketch=1400, geodesic=False)},
}


def measure(case: str, name: str, seed: int, limit: float) -> Figures:
    x = np.random.default_rng(seed).uniform(-1, 1, (_ROWS + _TEST_ROWS, 4)).astype(np.float32)
    y = np.sin(3 * x[:, 0] * x[:, 1]) * np.exp(x[:, 2]) + np.tanh(4 * x[:, 0] * x[:, 3])
    loss = ox.least_squares(lambda layers, row: network(layers, row[0]) - row[1])
    layers = random_layers([4, 30, 30, 1], seed, np.float32)

    def train(**options: Any) -> ox.Result:
        return ox.minimize(loss, layers, batch=(x[:_ROWS], y[:_ROWS]), **options)

    if name in SOLVERS:
        result = train(max_seconds=_SECONDS, max_steps=10**9, **SOLVERS[name])
    else:
        # A trial tells how many steps fit, so that the rate can decay over them.
        def decaying(steps: int, **options: Any) -> ox.Result:
            rule = ox.soap if name == "ox SOAP" else optax.adam
            optimizer = rule(optax.cosine_decay_schedule(3e-3, steps))
            return train(
                optimizer=optimizer, batch_size=256, tolerance=0, max_steps=steps, **options
            )

        result = decaying(decaying(10**9, max_seconds=_SECONDS / 3).steps * 3)
    error = jnp.sqrt(loss(result.params, (x[_ROWS:], y[_ROWS:]))) / y.std()
    return {"steps": result.steps, "error": float(error)}


SUITE = Suite(
    cases=["1,111 weights"],
    solvers=lambda case: [*SOLVERS, "ox SOAP", "Optax Adam"],
    measure=measure,
    columns={
        "steps": ("Steps", "{:,.0f}".format),
        "error": ("Relative test error", "{:.1e}".format),
    },
)
