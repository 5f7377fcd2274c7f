"""Spreading the examples over the devices of a mesh. Without a mesh, nothing here adds any code."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from optax_ext.checks import PyTree, is_traced


def with_automatic_axes[Function: Callable[..., Any]](function: Function) -> Function:
    """Lets XLA place the arrays inside `function`, and replicates its results. Goes under `jit`.

    With an argument that is split along an explicit axis, each slice and each product would have to
    name its sharding. Without one the axes stay, for a loss that closes over its sharded data.
    """

    def run(inputs: PyTree) -> PyTree:
        arguments, keywords = inputs
        return replicated(function(*arguments, **keywords))

    @functools.wraps(function)
    def wrapped(*arguments: PyTree, **keywords: PyTree) -> PyTree:
        inputs = arguments, keywords
        mesh, whole = _mesh_of(inputs), PartitionSpec()
        if not mesh.explicit_axes:
            return run(inputs)
        with jax.sharding.use_abstract_mesh(mesh):
            if not _may_be_split(inputs):
                return run(jax.sharding.reshard(inputs, whole))
            return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=whole)(inputs)

    return cast(Function, wrapped)


def tracing_for(inputs: PyTree) -> contextlib.AbstractContextManager[Any]:
    """The context that `with_automatic_axes` will give a function of `inputs`."""
    mesh = _mesh_of(inputs)
    if not mesh.explicit_axes:
        return contextlib.nullcontext()
    automatic = dict.fromkeys(mesh.explicit_axes if _may_be_split(inputs) else (), AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(automatic))


def type_of(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.core.ShapedArray) else jax.typeof(leaf)


def traced_type(leaf: Any, shape: tuple[int, ...] | None = None) -> Any:
    """The type that `leaf` has in that context, or that a part of it with this shape has."""
    kind, mesh = type_of(leaf), jax.sharding.get_abstract_mesh()
    mesh = kind.sharding.mesh if mesh.empty else mesh
    if shape is None and (mesh.empty or mesh == kind.sharding.mesh):
        return kind
    whole = NamedSharding(mesh, PartitionSpec())
    return kind.update(shape=kind.shape if shape is None else shape, sharding=whole)


def has_explicit_axes(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.mesh.explicit_axes)


def is_on_mesh(tree: PyTree) -> bool:
    return not _mesh_of(tree).empty


def largest_on_any_host(numbers: Sequence[float], array: jax.Array) -> Sequence[float]:
    """Lets the processes that share `array` decide alike from their own clocks."""
    if array.is_fully_addressable:
        return numbers
    return multihost_utils.process_allgather(np.array(numbers)).max(axis=0)


def count_devices(examples: PyTree) -> int:
    """How many devices share the work on `examples`."""
    mesh = _mesh_of(examples)
    return mesh.size if mesh.are_all_axes_auto and jax.tree.leaves(examples) else 1


def spread(tree: PyTree, axis: int = 0) -> PyTree:
    """The same arrays, each split along `axis` over all devices."""
    return _placed(tree, *[None] * axis, _mesh_of(tree).axis_names)


def replicated(tree: PyTree) -> PyTree:
    """The same arrays, whole on each device."""
    return _placed(tree)


def on_each_device(
    function: Callable[[PyTree, jax.Array], PyTree], examples: PyTree, count: int
) -> PyTree:
    """The results of `function(share, places)` for each device's share of the examples, stacked.

    `places` numbers them in the whole batch. Those from `count` on only fill the last shares up.
    """
    devices = count_devices(examples)
    length = math.ceil(count / devices)
    places = jnp.arange(devices * length)
    if len(places) > count:
        examples = jax.tree.map(lambda leaf: leaf[places % count], examples)
    shares = jax.tree.map(lambda x: x.reshape(devices, length, *x.shape[1:]), (examples, places))
    # Not `shard_map`, in which JAX fails to differentiate by weights that `function` closes over.
    return spread(jax.vmap(function)(*spread(shares)))


def beside(params: PyTree, state: PyTree) -> PyTree:
    """`state` where a step leaves it, so that the second step does not compile again."""
    leaf = jax.tree.leaves(params)[0]
    if is_traced(leaf) or not isinstance(leaf.sharding, NamedSharding):
        return state
    # Unlike `device_put`, this does not send the state between hosts to compare their copies.
    return jax.jit(_same, out_shardings=NamedSharding(leaf.sharding.mesh, PartitionSpec()))(state)


def check_same_data_everywhere(params: PyTree, data: PyTree) -> None:
    """Under `shard_map`, each device would move the shared weights in its own way."""

    def varying(tree: PyTree) -> set[str]:
        tracers = filter(is_traced, jax.tree.leaves(tree))
        return {axis for leaf in tracers for axis in jax.typeof(leaf).mat.varying}

    if axes := varying(data) - varying(params):
        raise ValueError(
            f"`update` runs inside a `shard_map` that splits the data over {sorted(axes)}, so it "
            "sees only one device's examples. Call it under `jax.jit` alone, with a sharded batch."
        )


def _may_be_split(inputs: PyTree) -> bool:
    # A split along an automatic axis does not show in the types.
    return bool(_mesh_of(inputs).auto_axes) or any(any(each.spec) for each in _shardings(inputs))


def _same(tree: PyTree) -> PyTree:
    return tree


def _placed(tree: PyTree, *axes: tuple[str, ...] | None) -> PyTree:
    if count_devices(tree) == 1:
        return tree
    sharding = NamedSharding(_mesh_of(tree), PartitionSpec(*axes))
    return jax.lax.with_sharding_constraint(tree, sharding)


def _shardings(tree: PyTree) -> list[Any]:
    """As the types have them: these name the mesh, but only its explicit axes."""
    return [jax.typeof(x).sharding for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def _mesh_of(tree: PyTree) -> AbstractMesh:
    meshes = (sharding.mesh for sharding in _shardings(tree))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), current) if current.empty else current
