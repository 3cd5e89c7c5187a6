"""Decide what each sum of weights is: a merge if they are gone, and else a fresh weight."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from graftax.surgery.change import nodes
from graftax.surgery.change.nodes import Merge, Node, reads, rewritten
from graftax.surgery.change.regions import Uses, is_known, overlap, uses
from graftax.surgery.run.program import ordered


@dataclasses.dataclass(frozen=True, eq=False)
class Sum(Node):
    """Whole arrays added up, before it is known whether they remain. `how` names the line."""

    how: Callable[[], str]


def settled_merges(roots: Sequence[Node], refusal: Callable[[int, str], Exception]) -> list[Node]:
    """A function's results, in which each `Merge` is of weights that are gone.

    `refusal(place, how)` makes the error for a result that could mean either.
    """
    summed = {p for node in ordered(roots) if isinstance(node, Merge | Sum) for p in reads(node)}
    if not summed:
        return list(roots)
    near = (root for root in roots if not summed.isdisjoint(reads(root)))
    remaining = uses(near, lambda node: isinstance(node, Merge | Sum))

    def refuse(node: Node, why: str) -> Exception:
        place = next(i for i, root in enumerate(roots) if node in ordered([root]))
        return refusal(place, f"{node.how()}, {why}" if isinstance(node, Sum) else f"a sum, {why}")

    def meet(a: Mapping[int, Uses], b: Mapping[int, Uses], at: Node) -> bool:
        pairs = [(a[param], b[param]) for param in a if param in b]
        if not all(is_known(*pair) or not all(pair) for pair in pairs):
            raise refuse(at, "whose traced indices do not tell whether its terms remain")
        return any(not is_known(*pair) or overlap(*pair) for pair in pairs)

    def remains(node: Node, at: Node) -> bool:
        return not remaining.keys().isdisjoint(reads(node)) and meet(uses([node]), remaining, at)

    def settle(before: Node, node: Node) -> Node:
        if isinstance(before, Merge) and remains(before, before):
            return nodes.fresh(node.shape)
        if not isinstance(before, Sum):
            return node
        # A term that was a fresh mean reads nothing by now.
        terms = [term for term in node.inputs if reads(term)]
        if len(terms) < 2:
            return nodes.Scale(node.shape, (terms[0],)) if terms else nodes.fresh(node.shape)
        stay = {remains(term, before) for term in terms}
        if stay == {True}:
            return nodes.fresh(node.shape)
        if len(stay) > 1:
            raise refuse(before, "which adds weights that remain to weights that do not")
        read = [uses([term]) for term in terms]
        if any(meet(a, b, before) for i, a in enumerate(read) for b in read[:i]):
            raise refuse(before, "whose terms are made of the same weights")
        return nodes.merge(nodes.stack(terms, 0), 0)

    return rewritten(roots, settle)
