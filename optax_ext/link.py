"""Optax's `init` and `update` for every method that reads the loss, and what a method declares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_ext.batch_statistics import map_statistics
from optax_ext.box import Box
from optax_ext.checks import PyTree, checked_weights, real_arrays
from optax_ext.compiling import as_pytree, compiled
from optax_ext.curvature.derivatives import value_and_grad
from optax_ext.objectives.calling import taken_keywords
from optax_ext.objectives.objective import BoundLoss, Structured, bind
from optax_ext.sharding import beside, check_same_data_everywhere, with_automatic_axes


class Declaration(NamedTuple):
    """What a method tells the stop rules. It travels in the state, which every wrapper keeps."""

    patience: int = 500  # The steps that it may need to get past a rise of the validation loss.
    accepted: jax.Array | None = None  # Whether the last step passed its descent test, if any.
    frozen: PyTree = None  # For each leaf, whether it is left out of the problem.
    l2: jax.Array | None = None  # A penalty that the method adds by itself.
    box: Box | None = None  # The bounds that it keeps.


@functools.singledispatch
def declaration(state: PyTree) -> Declaration:
    """A method registers its own. Any other state declares what its parts do."""
    whole = Declaration()
    for part in jax.tree.leaves(state, is_leaf=lambda node: node is not state):
        if part is not state:
            own = declaration(part)._asdict()
            own["patience"] = min(own["patience"], whole.patience)
            whole = whole._replace(**{name: x for name, x in own.items() if x is not None})
    return whole


class Method:
    """A subclass is a registered dataclass of settings, and implements `init` and `update`."""

    def init(self, params: PyTree) -> Any:
        raise NotImplementedError

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, Any]:
        raise NotImplementedError

    def evaluation(self, state: Any, params: PyTree) -> tuple[jax.Array, PyTree] | None:
        """The loss and its gradient at the weights that the last step led to, if it has them.

        A method that knows only the loss gives None for the gradient.
        """
        return None

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(_Init(self), _Update(self))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Init:
    method: Method

    def __call__(self, params: PyTree) -> Any:
        return self.method.init(params)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Update:
    method: Method

    def __call__(self, *arguments: PyTree, **keywords: Any) -> tuple[PyTree, Any]:
        return self.method.update(*arguments, **keywords)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Foreign(Method):
    """Optax's own, or a chain or a wrapper, which may change a step after it has been evaluated."""

    init_fn: Partial
    update_fn: Partial

    def init(self, params: PyTree) -> Any:
        return self.init_fn(params)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, Any]:
        return self.update_fn(updates, state, params, **taken_keywords(self.update_fn, keywords))


def as_method(optimizer: Any) -> Method:
    """Takes anything with `init` and `update`: `optax.MultiSteps` is no transformation by type."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"The optimizer must be an Optax transformation, not a {type(optimizer).__name__}. "
            "Call the factory, as in `ox.levenberg_marquardt()`, and pass data as `batch=`."
        )
    init, update = optimizer.init, optimizer.update
    if isinstance(init, _Init) and isinstance(update, _Update) and init.method is update.method:
        return update.method
    return Foreign(as_pytree(init), as_pytree(update))


def with_loss(
    keywords: dict[str, Any], params: PyTree, change: Callable[[BoundLoss], BoundLoss]
) -> dict[str, Any]:
    """The keywords of `update`, with a changed `value_fn` that holds its own data."""
    if (value_fn := keywords.get("value_fn")) is None:
        return keywords
    data = taken_keywords(value_fn, keywords).keys() - {"value", "grad"}
    rest = {name: x for name, x in keywords.items() if name not in data}
    return rest | {"value_fn": change(bind(value_fn, params, keywords))}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arguments of a step. Those that the caller left out are None."""

    shaped: PyTree  # The incoming updates. None declares that they are the gradient itself.
    params: PyTree
    value: Any
    grad: PyTree
    loss: Any

    @property
    def updates(self) -> PyTree:
        return self.grad if self.shaped is None else self.shaped

    @property
    def is_complete(self) -> bool:
        return self.value is not None and self.grad is not None

    def completed(self) -> "Inputs":
        """With the value and the gradient, if there is a loss to compute them from."""
        if self.is_complete or self.loss is None:
            return self
        value, grad = value_and_grad(self.loss, self.params)
        return dataclasses.replace(self, value=value, grad=grad if self.grad is None else self.grad)

    def free_leaves(self) -> PyTree:
        """For each leaf, whether it may move, or None if all may.

        `optax.freeze` shows only as updates that are all zero.
        """
        return jax.tree.map(lambda leaf: jnp.any(leaf != 0), self.shaped)


class Link(Method):
    """A method whose step is compiled. A subclass implements `start` and `apply`."""

    needs_loss: ClassVar[bool] = True
    needs_params: ClassVar[bool] = True
    needs_residuals: ClassVar[bool] = False
    needs_gradient: ClassVar[bool] = True  # If not, `apply` takes inputs without any.
    is_plain_levenberg_marquardt: ClassVar[bool] = False  # Many fits may then go in lockstep.

    def start(self, params: PyTree) -> Any:
        raise NotImplementedError

    def apply(self, inputs: Inputs, state: Any) -> tuple[PyTree, Any]:
        raise NotImplementedError

    def traced(self) -> Self:
        """With its schedules as they are now."""
        return self

    def stage(self, state: Any) -> Self:
        """Without what this state does not need yet, or any more, so that less is compiled."""
        return self

    def covers(self, state: Any) -> Any:
        """Whether this `stage` can take the next step."""
        return True

    def check(self, loss: Any) -> None:
        """Refuses a loss that it cannot use."""
        if self.needs_residuals and not isinstance(loss, Structured):
            raise TypeError(
                "This method needs residuals or outputs, but the loss is a plain function. Build "
                "`loss = ox.least_squares(lambda params, example: prediction - target)` or "
                "`ox.supervised(apply_fn, loss_fn)`, and pass `value_fn=loss` itself: "
                "`jax.jit(loss)` or a lambda around it hides them."
            )

    def init(self, params: PyTree) -> Any:
        if self.needs_loss:
            _check_not_masked(params)
        params = checked_weights(params)
        return beside(params, _start(self.traced(), params))

    def update(
        self,
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        value: Any = None,
        grad: PyTree = None,
        value_fn: Any = None,
        **keywords: Any,
    ) -> tuple[PyTree, Any]:
        if value_fn is not None or grad is not None:
            _check_not_masked(params)
        if self.needs_loss and not callable(value_fn):
            raise TypeError(
                f"This method evaluates the loss, but `value_fn` is {value_fn!r}. Call "
                "`update(grad, state, params, value=value, grad=grad, value_fn=loss, batch=batch)`"
                ". Flax's `TrainState` drops these keywords: use that of `optax_ext.flax`."
            )
        loss = None
        if self.needs_params or params is not None:
            params = checked_weights(params)
        if value_fn is not None and params is not None:
            self.check(value_fn.objective if isinstance(value_fn, BoundLoss) else value_fn)
            loss = bind(value_fn, params, keywords)
            # A plain function may well average over the devices itself.
            if isinstance(loss.objective, Structured):
                check_same_data_everywhere(params, (loss.batch, loss.context))
        updates, grad = (map_statistics(jnp.zeros_like, real_arrays(x)) for x in (updates, grad))
        inputs = Inputs(updates, params, real_arrays(value), grad, loss)
        return _apply(self.traced(), inputs, state)


@compiled
def _start(link: Link, params: PyTree) -> Any:
    return link.start(params)


@compiled
@with_automatic_axes
def _apply(link: Link, inputs: Inputs, state: Any) -> tuple[PyTree, Any]:
    return link.apply(inputs, state)


def _check_not_masked(params: Any) -> None:
    """Refuses `optax.masked` and `optax.partition`, which hide weights that `value_fn` needs."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise TypeError(
            "This method evaluates `value_fn`, which needs all the weights, but `optax.masked` or "
            "`optax.partition` hides some. To hold weights still, use "
            "`ox.freeze(optimizer, mask)`, or chain `optax.freeze(mask)` in front."
        )
