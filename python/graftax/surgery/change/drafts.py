"""Expressions whose sizes are not settled: only the new parameter tells a `Resize` its shape."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graftax._core.errors import SurgeryError
from graftax._core.state.slots import Shape
from graftax.surgery.change import nodes
from graftax.surgery.change.nodes import Fresh, Node, Noted, resized
from graftax.surgery.run.program import ordered

# A shape in which None stands for a size that later edits do not decide.
Wanted: TypeAlias = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """One edit of some drafts, and the shape that it gives if no `Resize` changes any.

    Attributes:
        open: There is a `Resize` in it.
    """

    edit: str
    inputs: tuple["Draft", ...]
    shape: Shape
    axis: int = 0
    argument: Any = None
    open: bool = False

    @staticmethod
    def of(node: Node) -> "Draft":
        """One that is settled."""
        return Draft("node", (), node.shape, argument=node)

    @staticmethod
    def stacked(parts: Sequence["Draft"], axis: int) -> "Draft":
        """Side by side on a new axis."""
        shape = (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])
        return Draft("stack", tuple(parts), shape, axis, open=any(part.open for part in parts))

    def resized(self) -> "Draft":
        """Cut or padded at the end of each axis."""
        return Draft("resize", (self,), self.shape, open=True)

    def gathered(self, axis: int, index: Any) -> "Draft":
        """Rows by index."""
        shape = resized(self.shape, axis, len(index))
        return Draft("gather", (self,), shape, axis, index, self.open)

    def picked(self, axis: int, row: int) -> "Draft":
        """One row, without its axis."""
        return Draft("pick", (self,), resized(self.shape, axis), axis, row, self.open)

    def noted(self, **notes: Any) -> "Draft":
        """See `Noted`."""
        return Draft("note", (self,), self.shape, argument=notes, open=self.open)


def settled(
    wanted: Sequence[tuple[Draft, Shape | None]], name: Callable[[int], str] | None
) -> list[Node]:
    """Each draft as a node, with the sizes that lead to its shape, if that is given.

    `name` names one by its place, for an error. Without it, what cannot be made is only read.
    """
    done: dict[tuple[Draft, Wanted], Node] = {}
    seen: set[tuple[Draft, Wanted]] = set()
    roots = [_asked(draft, shape) for draft, shape in wanted]
    for place, root in enumerate(roots):
        for key in ordered([root], lambda key: _inputs(*key), seen):
            inputs = [done[x] for x in _inputs(*key)]
            shapes = sorted({x.shape for x in inputs if not isinstance(x, Fresh)})
            if len(shapes) > 1 and name:
                raise SurgeryError(
                    f"Cannot make {name(place)}: it stacks parameters of the shapes {shapes}. "
                    "Resize them first."
                )
            done[key] = _built(
                *key, [_fitted(x, max(shapes, default=inputs[0].shape)) for x in inputs]
            )
    return [done[root] for root in roots]


def _asked(draft: Draft, shape: Wanted | None) -> tuple[Draft, Wanted]:
    matters = draft.open and shape is not None and len(shape) == len(draft.shape)
    return draft, shape if matters and shape is not None else (None,) * len(draft.shape)


def _inputs(draft: Draft, wanted: Wanted) -> list[tuple[Draft, Wanted]]:
    before, after = wanted[: draft.axis], wanted[draft.axis :]
    theirs = {
        "stack": (*before, *after[1:]),
        "gather": (*before, None, *after[1:]),
        "pick": (*before, None, *after),
        "note": wanted,
    }
    return [_asked(source, theirs.get(draft.edit)) for source in draft.inputs]


def _built(draft: Draft, wanted: Wanted, inputs: list[Node]) -> Node:
    match draft.edit:
        case "stack":
            return nodes.stack(inputs, draft.axis)
        case "gather":
            return nodes.gather(inputs[0], draft.axis, draft.argument)
        case "pick":
            return nodes.pick(inputs[0], draft.axis, draft.argument)
        case "resize":
            return _fitted(inputs[0], wanted)
        case "note" if not isinstance(inputs[0], Fresh):
            return Noted(inputs[0].shape, (inputs[0],), **draft.argument)
    node: Node = inputs[0] if inputs else draft.argument
    return node


def _fitted(node: Node, shape: Wanted) -> Node:
    if len(shape) != len(node.shape):
        return nodes.fresh(size or 0 for size in shape)
    for axis, size in enumerate(shape):
        if size is not None and size != (had := node.shape[axis]):
            more = nodes.fresh(resized(node.shape, axis, max(size - had, 0)))
            node = nodes.concat([nodes.gather(node, axis, range(min(size, had))), more], axis)
    return node
