"""This library, through `update` and through `minimize`."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from bench.solvers.base import Finish
from bench.tasks import Task


class _OutOfTimeError(Exception):
    pass


class Ours:
    def __init__(self, task: Task, method: str, jit: bool = True, **settings: Any) -> None:
        counts = {key: len(jax.tree.leaves(data)[0]) for key, data in task.batch.items()}
        weights = {key: count / sum(counts.values()) for key, count in counts.items()}
        self.task, self.loss = task, ox.least_squares(task.functions, weights=weights)
        self.optimizer = getattr(ox, method)(**settings)
        self.state = self.optimizer.init(task.params)
        self._compiled_step = jax.jit(self._step) if jit else self._step

    def _step(self, params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        value, grad = jax.value_and_grad(self.loss)(params, batch)
        updates, state = self.optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=self.loss, batch=batch
        )
        return optax.apply_updates(params, updates), state

    def step(self) -> object:
        task = self.task
        return jax.block_until_ready(self._compiled_step(task.params, self.state, task.batch))

    def race(self, target: float, seconds: float) -> Finish:
        deadline = time.perf_counter() + seconds

        def watch(step: int, value: float) -> None:
            if time.perf_counter() > deadline and value > target and seconds > 0:
                raise _OutOfTimeError(Finish(value, step))

        task = self.task
        options: dict[str, Any] = {
            "target": target,
            "max_steps": 10**9 if seconds else 2,
            "progress": watch,
        }
        try:
            result = ox.minimize(
                self.loss, task.params, self.optimizer, batch=task.batch, **options
            )
        except _OutOfTimeError as late:
            return late.args[0]
        return Finish(float(result.value), result.steps)

    def count_evaluations(self, target: float, max_steps: int) -> int:
        """Repeats a run, untimed, with a link that adds up what the line search reports."""

        def update(updates: Any, state: Any, params: Any, **keywords: Any) -> Any:
            updates, inner = self.optimizer.update(updates, state[1], params, **keywords)
            return updates, (state[0] + inner[-1].evaluations, inner)

        counting = optax.GradientTransformationExtraArgs(
            lambda params: (jnp.int32(1), self.optimizer.init(params)), update
        )
        options: dict[str, Any] = {
            "batch": self.task.batch,
            "target": target,
            "max_steps": max_steps,
        }
        return int(ox.minimize(self.loss, self.task.params, counting, **options).state[0])
