"""The peers whose loops run in Python."""

import math
import time
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from bench.solvers.base import Finish, Watch, ignore
from bench.tasks import Layers, Task


class SciPy:
    """`scipy.optimize` with compiled JAX derivatives. `"trf"` is its least-squares solver."""

    def __init__(self, task: Task, method: str) -> None:
        weights, unravel = ravel_pytree(task.params)

        def on_host(function: Any) -> Any:
            compiled = jax.jit(function)

            def call(*vectors: np.ndarray) -> Any:
                result = compiled(task.batch, *(v.astype(weights.dtype) for v in vectors))
                return jax.tree.map(lambda x: np.asarray(x, np.float64), result)

            return call

        def value_and_grad(batch: Any, weights: jax.Array) -> Any:
            return jax.value_and_grad(lambda w: task.loss(unravel(w), batch))(weights)

        self.method, self.start = method, np.asarray(weights, np.float64)
        self.unravel = lambda vector: unravel(vector.astype(weights.dtype))
        self.value_and_grad = on_host(value_and_grad)
        self.product = on_host(
            lambda batch, w, v: jax.jvp(lambda w: value_and_grad(batch, w)[1], (w,), (v,))[1]
        )
        self.residuals = on_host(lambda batch, w: task.residuals(unravel(w), batch))
        self.jacobian = on_host(lambda batch, w: task.jacobian(unravel(w), batch))

    def step(self) -> object:
        return self.race(math.inf, 0, ignore)

    def race(self, target: float, seconds: float, watch: Watch) -> Finish:
        import scipy.optimize

        deadline, steps = time.perf_counter() + seconds, 0

        def after_step(intermediate_result: Any) -> None:
            nonlocal steps
            steps += 1
            watch(self._loss(intermediate_result), partial(self.unravel, intermediate_result.x))
            if self._loss(intermediate_result) <= target or time.perf_counter() > deadline:
                raise StopIteration

        if self.method == "trf":
            tolerances = {"ftol": None, "xtol": 1e-15, "gtol": None, "max_nfev": 10**9}
            result = scipy.optimize.least_squares(
                self.residuals, self.start, self.jacobian, callback=after_step, **tolerances
            )
        else:
            result = scipy.optimize.minimize(
                self.value_and_grad,
                self.start,
                method=self.method,
                jac=True,
                hessp=self.product if self.method in ("Newton-CG", "trust-ncg") else None,
                tol=0,
                callback=after_step,
                options={"maxiter": 10**9}
                | ({"maxfun": 10**9} if self.method == "L-BFGS-B" else {}),
            )
        return Finish(self._loss(result), steps, result.nfev)

    def _loss(self, result: Any) -> float:
        return float(np.mean(result.fun**2) if self.method == "trf" else result.fun)


class TorchLM:
    """`torch-levenberg-marquardt`, on the tasks without derivatives by the inputs."""

    def __init__(self, task: Task, damping: float = 1e-3, chunk: int | None = None) -> None:
        import torch
        import torch_levenberg_marquardt as library

        if list(task.functions) != ["data"]:
            raise NotImplementedError
        activation = {
            "tanh": torch.nn.Tanh(),
            "gelu": torch.nn.GELU(approximate="tanh"),
            "silu": torch.nn.SiLU(),
        }[task.activation]
        layers = []
        for kernel, bias in task.params:
            layer = torch.nn.Linear(*kernel.shape)
            layer.load_state_dict(
                {"weight": torch.tensor(np.array(kernel).T), "bias": torch.tensor(np.array(bias))}
            )
            layers += [layer, activation]
        self.data = [torch.tensor(np.array(array)) for array in task.batch["data"]]
        self.layers: Any = layers[::2]
        loss = library.loss.MSELoss()
        if task.is_classification:
            self.data[1], loss = self.data[1].long(), library.loss.CrossEntropyLoss()
        self.module = library.training.LevenbergMarquardtModule(
            torch.nn.Sequential(*layers[:-1]),
            loss_fn=loss,
            damping_strategy=library.damping.StandardDampingStrategy(starting_value=damping),
            solve_method="cholesky",
            max_batch_size=chunk,
        )
        self.start = self.module.flat_params.clone()

    def step(self) -> object:
        self.module.flat_params.copy_(self.start)
        self.module.backup_parameters()
        self.module.damping_strategy.reset()
        return self.module.training_step(*self.data)

    def race(self, target: float, seconds: float, watch: Watch) -> Finish:
        deadline, steps = time.perf_counter() + seconds, 1
        outcome: Any = self.step()
        while outcome[1] > target and not outcome[2] and time.perf_counter() < deadline:
            outcome, steps = self.module.training_step(*self.data), steps + 1
            watch(float(outcome[1]), self._weights)
        watch(float(outcome[1]), self._weights)
        return Finish(float(outcome[1]), steps)

    def _weights(self) -> Layers:
        return [(one.weight.detach().numpy().T, one.bias.detach().numpy()) for one in self.layers]
