"""This library, through `update` and through `minimize`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from bench import tasks
from bench.solvers.base import Finish, Watch


def objective(task: tasks.Task) -> tuple[Any, Any]:
    """The task's loss as an objective, and its batch."""
    if task.is_classification:
        network = functools.partial(tasks.network, activation=task.activation)
        return ox.supervised(network, tasks.cross_entropy), task.batch["data"]
    counts = {key: len(jax.tree.leaves(data)[0]) for key, data in task.batch.items()}
    weights = {key: count / sum(counts.values()) for key, count in counts.items()}
    return ox.least_squares(task.functions, weights=weights), task.batch


class Ours:
    """With no `method`, `minimize` chooses."""

    def __init__(
        self, task: tasks.Task, method: str | None = None, jit: bool = True, **settings: Any
    ) -> None:
        self.params, (self.loss, self.batch) = task.params, objective(task)
        self.optimizer: Any = method and getattr(ox, method)(**settings)
        self._compiled_step = jax.jit(self._step) if jit else self._step

    @functools.cached_property
    def _state(self) -> Any:
        return self.optimizer.init(self.params)

    def _step(self, params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        value, grad = jax.value_and_grad(self.loss)(params, batch)
        updates, state = self.optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=self.loss, batch=batch
        )
        return optax.apply_updates(params, updates), state

    def step(self) -> object:
        return jax.block_until_ready(self._compiled_step(self.params, self._state, self.batch))

    def minimize(self, **options: Any) -> ox.Result:
        return ox.minimize(self.loss, self.params, self.optimizer, batch=self.batch, **options)

    def race(self, target: float, seconds: float, watch: Watch) -> Finish:
        def report(step: int, value: float) -> None:
            # `progress` shows no weights, so the run would be repeated up to here.
            watch(value, lambda: self.minimize(max_steps=step).params)

        length = {"max_steps": 10**9, "max_seconds": seconds} if seconds else {"max_steps": 2}
        result = self.minimize(target=target, progress=report, **length)
        watch(float(result.value), lambda: result.params)
        return Finish(float(result.value), result.steps)

    def count_evaluations(self, target: float, max_steps: int) -> int:
        """Repeats a run, untimed, with a link that adds up what the line search reports."""

        def update(updates: Any, state: Any, params: Any, **keywords: Any) -> Any:
            updates, inner = self.optimizer.update(updates, state[1], params, **keywords)
            return updates, (state[0] + inner[-1].evaluations, inner)

        counting = optax.GradientTransformationExtraArgs(
            lambda params: (jnp.int32(1), self.optimizer.init(params)), update
        )
        options = {"batch": self.batch, "target": target, "max_steps": max_steps}
        return int(ox.minimize(self.loss, self.params, counting, **options).state[0])
