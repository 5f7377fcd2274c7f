"""The default training: SOAP on mini-batches, with a weight decay that held-out rows choose.

The networks train under an ever weaker decay. They then go back to the stage with the lowest
held-out loss, take in their held-out rows, and finish under its decay with a falling learning rate.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_ext as ox
from optax_ext.sklearn.network import Layers, Network
from optax_ext.sklearn.rows import Split
from optax_ext.sklearn.task import Fit, Task

_RATE, _AVERAGING = 0.05, 0.1
_STAGES, _FIRST_DECAY, _LAST_DECAY = 10, 3.0, 0.1
_WEAK_DECAYS, _WEAK_SHARE, _WEAK_GAIN = (0.03, 0.01, 0.003), 0.3, 0.9
# Decay alone lets a network fit noise once the rate has fallen. So a strong one comes with a
# penalty, whose `alpha` is this many times its square. On few rows it would crush a network.
_PENALTY, _FEW_ROWS = 1.5, 200
_GOOD_PROGRESS = 0.5  # The share of the first stage's held-out loss that the best one has left.
_FINISH = 2.5  # Steps to finish, for each step up to the chosen stage.
_STEPS, _ROWS = 700, 1000  # Past so many rows, the steps grow with their root.
# A program takes this many steps on batches of one size, so that it serves any number of rows.
_CHUNK, _BATCH = 20, 256

# Rotating a longer side would cost far more than the gradient.
_soap = functools.partial(ox.soap, b1=0.9, max_size=256)
_BY_LOSS = operator.attrgetter("held_out_loss")


class _Member(NamedTuple):
    layers: Layers
    state: Any
    average: Layers  # Of the last steps, which is free of most of their noise.


class _Stage(NamedTuple):
    members: list[_Member]
    decay: float
    step: int
    held_out_loss: float


def search_decay(task: Task, starts: list[Layers], splits: list[Split]) -> Fit:
    usual_steps = round(_STEPS * max(1, len(task.rows.x) / _ROWS) ** 0.5)
    steps = task.max_iter or usual_steps
    stage, left = _Stage(list(map(_start, starts)), _LAST_DECAY, 0, math.inf), steps
    if len(splits[0].validation):
        stage = _best_stage(task, stage, splits, math.ceil(steps / (1 + _FINISH)))
        left = min(round(_FINISH * stage.step), (task.max_iter or math.inf) - stage.step)

    rates, everything = np.linspace(_RATE, 0, left, endpoint=False), np.arange(len(task.rows.x))
    members = [
        _train(task, member, np.setdiff1d(everything, split.reserved), rates, stage.decay)
        for member, split in zip(stage.members, splits, strict=True)
    ]
    networks = [jax.device_get(member.average) for member in members]
    return Fit(networks, stage.step + left, steps < usual_steps and stage.decay == _LAST_DECAY)


def _best_stage(task: Task, start: _Stage, splits: list[Split], steps: int) -> _Stage:
    def after(stage: _Stage, decay: float, steps: int) -> _Stage:
        members = [
            _train(task, member, split.training, np.full(steps, _RATE), decay)
            for member, split in zip(stage.members, splits, strict=True)
        ]
        return _Stage(members, decay, stage.step + steps, _held_out_loss(task, members, splits))

    decays = np.geomspace(_LAST_DECAY, _FIRST_DECAY, min(_STAGES, steps))[::-1]
    first = best = stage = after(start, decays[0], steps // len(decays))
    for decay in decays[1:]:
        stage = after(stage, decay, steps // len(decays))
        best = min(best, stage, key=_BY_LOSS)
        if stage.step - best.step >= (task.n_iter_no_change or math.inf):
            break
    # Where the pattern has no linear part, the first decays may have killed the units.
    if best.held_out_loss > _GOOD_PROGRESS * first.held_out_loss:
        return min(best, after(start, _LAST_DECAY, steps), key=_BY_LOSS)
    # Data with little noise want still less. That takes steps beyond the plan.
    for weak in _WEAK_DECAYS if task.max_iter is None and best is stage else ():
        stage = after(stage, weak, round(_WEAK_SHARE * steps))
        if stage.held_out_loss > _WEAK_GAIN * best.held_out_loss:
            break
        best = stage
    return best


def _held_out_loss(task: Task, members: list[_Member], splits: list[Split]) -> float:
    """Of all networks together, as one network's few rows would choose by chance."""
    total = 0.0
    for member, split in zip(members, splits, strict=True):
        x, y, weights = task.rows.at(split.validation)
        outputs = task.network.outputs(jax.device_get(member.average), x)
        total += weights @ task.network.losses(outputs, y)
    return total


def _train(
    task: Task, member: _Member, indices: np.ndarray, rates: np.ndarray, decay: float
) -> _Member:
    l2 = task.l2 + _PENALTY * decay**2 / max(len(indices), _FEW_ROWS)
    rates = np.pad(rates, (0, -len(rates) % _CHUNK)).reshape(-1, _CHUNK)
    picks = indices[_shuffled(task.rows.weights[indices], rates.size * _BATCH, task.rng)]
    for chunk, batches in zip(rates, picks.reshape(-1, _CHUNK, _BATCH), strict=True):
        x, y, _ = task.rows.at(batches)
        member = _steps(task.network, member, x, y, chunk, float(decay), float(l2))
    return member


def _shuffled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices for one epoch after another, in which each row comes as often as its weight says."""
    size, ends = len(weights), np.cumsum(weights)
    places = (np.arange(size) + rng.random((math.ceil(count / size), 1))) * (ends[-1] / size)
    return rng.permuted(np.searchsorted(ends[:-1], places), axis=1).ravel()[:count]


@jax.jit
def _start(layers: Layers) -> _Member:
    return _Member(layers, _soap(_RATE, weight_decay=_LAST_DECAY).init(layers), layers)


@functools.partial(jax.jit, static_argnums=0)
def _steps(
    network: Network, member: _Member, x: Any, y: Any, rates: Any, decay: float, l2: float
) -> _Member:
    def loss(layers: Layers, x: jax.Array, y: jax.Array) -> jax.Array:
        penalty = sum((kernel**2).sum() for kernel, _ in layers)
        return network.losses(network.outputs(layers, x), y).mean() + l2 / 2 * penalty

    def step(member: _Member, inputs: tuple[jax.Array, ...]) -> tuple[_Member, None]:
        x, y, rate = inputs
        grad = jax.grad(loss)(member.layers, x, y)
        updates, state = _soap(rate, weight_decay=decay).update(grad, member.state, member.layers)
        layers: Any = optax.apply_updates(member.layers, updates)
        average: Any = optax.incremental_update(layers, member.average, _AVERAGING)
        return _Member(layers, state, average), None

    return jax.lax.scan(step, member, (x, y, rates))[0]
