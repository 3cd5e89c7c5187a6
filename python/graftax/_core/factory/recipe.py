"""The decorator on every factory: it checks the arguments and remembers them.

The functions that a factory returns compare, hash, print and pickle as the call that made them.
A transformation is a tuple of two such functions, so it inherits all four.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ParamSpec, TypeVar, cast

from jax.typing import ArrayLike

from graftax._core.factory.arguments import DtypeRule, Rule, rule_of
from graftax._core.factory.boundary import guarded_update
from graftax._core.factory.link import own_link
from graftax._core.state.variables import without_misfit_variables
from graftax._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    Link,
    OptState,
    Params,
    Updates,
)
from graftax._core.values import brief, fingerprint, snapshot

_P = ParamSpec("_P")
_Made = TypeVar("_Made")
_RULES: dict[Callable[..., Any], Mapping[str, Rule | DtypeRule]] = {}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """A call of a factory, with its defaults filled in.

    Attributes:
        built_as: The call of another factory whose result this one returned, such as a `chain`.
    """

    factory: Callable[..., Any]
    call: inspect.BoundArguments
    built_as: "Recipe | None" = None

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The arguments by name."""
        return self.call.arguments

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.factory, fingerprint(list(self.arguments.values()))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Recipe) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if show := getattr(self.factory, "show", None):
            return cast(str, show(**self.arguments))
        return f"{self.factory.__name__}({show_arguments(self.call)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # What was made pickles as its recipe, so a recipe unpickles as what it makes. The
        # pickle's memo then lets `init` and `update` share one call of the factory.
        return functools.partial(self.factory, **self.call.kwargs), self.call.args


def show_arguments(call: inspect.BoundArguments) -> str:
    """Print the arguments of a call that differ from their defaults."""
    shown: list[str] = []
    for name, value in call.arguments.items():
        parameter = call.signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            shown += map(brief, value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            shown += (f"{key}={brief(item)}" for key, item in value.items())
        elif fingerprint(value) != fingerprint(parameter.default):
            shown.append(f"{name}={brief(value)}")
    return ", ".join(shown)


class _Function:
    """A function that a recipe made."""

    role = ""

    def __init__(self, made_by: Recipe, function: Callable[..., Any]) -> None:
        self.recipe = made_by
        self.function = function
        self.__name__ = f"{made_by.factory.__name__}_{self.role or 'fn'}"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.recipe == other.recipe

    def __hash__(self) -> int:
        return hash((self.role, self.recipe))

    def __repr__(self) -> str:
        return f"{self.recipe!r}.{self.role}" if self.role else repr(self.recipe)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pick, (self.recipe, self.role)

    def __copy__(self) -> "_Function":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Function":
        return self


def _pick(made: Any, role: str) -> Any:
    return getattr(made, role) if role else made


class _Init(_Function):
    role = "init"

    def __call__(self, params: Params) -> OptState:
        return without_misfit_variables(self.function(params), params)


class _Update(_Function):
    role = "update"

    @property
    def link(self) -> Link:
        """The update without the checks that a chain needs only once, at its ends."""
        return self.function

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        returns_updates = getattr(self.recipe.factory, "returns_updates", True)
        return guarded_update(
            self.function, updates, state, params, extra_args, returns_updates=returns_updates
        )


class _Schedule(_Function):
    def __call__(self, count: ArrayLike) -> Any:
        return self.function(count)


def recipe(factory: Callable[_P, _Made]) -> Callable[_P, _Made]:
    """Decorate a factory of transformations or of schedules.

    Arguments are checked against their annotations (see `arguments`). A transformation's `update`
    is read through its own signature (see `link.own_link`).
    """
    signature = inspect.signature(factory)
    rules = {n: rule for n, p in signature.parameters.items() if (rule := rule_of(p.annotation))}
    name = factory.__name__

    @functools.wraps(factory)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        try:
            call = signature.bind(*snapshot(args), **snapshot(kwargs))
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        call.apply_defaults()
        for argument, rule in rules.items():
            rule.check(name, argument, call.arguments[argument])
        made: Any = factory(*call.args, **call.kwargs)
        made_by = Recipe(make, call, recipe_of(made))
        if isinstance(made, GradientTransformation):
            return GradientTransformationExtraArgs(
                _Init(made_by, made.init), _Update(made_by, own_link(name, made.update))
            )
        return _Schedule(made_by, made)

    _RULES[make] = rules
    return make


def recipe_for(public: Callable[..., Any]) -> Callable[[Callable[_P, _Made]], Callable[_P, _Made]]:
    """`recipe`, for the factory behind a public class or function that takes the same arguments.

    Errors and reprs carry the public name, and `inject_hyperparams` treats both alike.
    """

    def decorate(factory: Callable[_P, _Made]) -> Callable[_P, _Made]:
        factory.__name__ = public.__name__
        make = recipe(factory)
        _RULES[public] = _RULES[make]
        return make

    return decorate


def recipe_of(tx: Any) -> Recipe | None:
    """The call that made a transformation's `update`, or None if it is foreign."""
    update = getattr(tx, "update", None)
    return update.recipe if isinstance(update, _Update) else None


def same_recipe(a: Any, b: Any) -> bool:
    """Whether two transformations, ours or foreign, were made by the same calls."""
    return bool(a == b)


def injectable_rules(factory: Callable[..., Any]) -> dict[str, Rule] | None:
    """The rules of a factory's hyperparameters, or None if it is foreign."""
    rules = _RULES.get(factory) if inspect.isfunction(factory) or inspect.isclass(factory) else None
    if rules is None:
        return None
    return {n: rule for n, rule in rules.items() if isinstance(rule, Rule) and rule.injectable}
