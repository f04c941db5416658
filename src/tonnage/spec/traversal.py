"""Walks over the weights of a spec, or of a part of one."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from tonnage.spec.draft import DraftSpec
from tonnage.spec.image_tower import ImageTower
from tonnage.spec.pooler import Pooler
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Matrix, Norm, Vector, Weight

_Node = TypeVar("_Node")


def map_matrices(node: _Node, change: Callable[[Matrix], Matrix]) -> _Node:
    """A spec, or a part of one, with every matrix changed."""
    if isinstance(node, Matrix):
        return cast(_Node, change(node))
    if isinstance(node, tuple):
        return cast(_Node, tuple(map_matrices(item, change) for item in node))
    if children := dict(_children(node)):
        return cast(_Node, replace(cast(Any, node), **{k: map_matrices(v, change) for k, v in children.items()}))
    return node


def weights_in(node: object) -> Iterator[Weight]:
    if isinstance(node, Matrix):
        yield from node.pieces
    elif isinstance(node, Norm):
        yield from node.vectors
    elif isinstance(node, Vector):
        yield node
    else:
        for child in node if isinstance(node, tuple) else (child for _, child in _children(node)):
            yield from weights_in(child)


def _children(node: object) -> Iterator[tuple[str, object]]:
    """The fields that may hold weights."""
    if is_dataclass(node) and not isinstance(node, Rope | Pooler | ImageTower | DraftSpec):
        for field in fields(node):
            value = getattr(node, field.name)
            if not isinstance(value, int | float | str | None):
                yield field.name, value
