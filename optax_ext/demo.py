"""`python -m optax_ext`: several optimizers train one Flax network on real data."""

import functools

import jax
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import optax_ext as ox
from optax_ext.flax import MLP

TARGET = 1e-6
MAX_STEPS = 20_000


def main() -> None:
    inputs, labels = load_breast_cancer(return_X_y=True)
    x, held_out_x, y, held_out_y = train_test_split(inputs, labels, random_state=0)
    scaler = StandardScaler().fit(x)
    batch = scaler.transform(x).astype(np.float32), y
    held_out = scaler.transform(held_out_x).astype(np.float32), held_out_y

    model = MLP([64, 64, 1])
    params = jax.jit(model.init)(jax.random.key(0), batch[0][0])
    loss = ox.least_squares(lambda params, example: model.apply(params, example[0]) - example[1])
    main_three = {
        "ox.levenberg_marquardt": ox.levenberg_marquardt(),
        "optax.lbfgs": optax.lbfgs(),
        "optax.adam(0.01)": optax.adam(0.01),
    }
    others = {
        "ox.ssbroyden": ox.ssbroyden(),
        "ox.lbfgs": ox.lbfgs(),
        "ox.rprop(0.001)": ox.rprop(0.001),
    }
    race = functools.partial(ox.compare, loss, params, batch=batch, max_steps=MAX_STEPS)

    print(
        f"A Flax MLP with {optax.tree.size(params):,} weights learns {len(x)} rows of the "
        "Wisconsin breast cancer data.\nErrors are mean squares, and seconds leave out compiling."
        f"\n\nTo a training loss of {TARGET:g}:",
        flush=True,
    )
    print(race(main_three | others, target=TARGET))
    print(f"\nStopped early, at the lowest error on {len(held_out_x)} held-out rows:", flush=True)
    print(race(main_three, validation=held_out))
