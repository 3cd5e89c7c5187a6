"""A Keras optimizer that keeps a transformation's state in its variables."""

import collections
import dataclasses
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from graftax._core.kernel.apply import apply_updates
from graftax._core.state.components import components
from graftax._core.types import GradientTransformation, OptState, Params
from graftax._native import leaves_with_keys
from graftax.combinators._hyperparams import hyperparams, set_hyperparams
from graftax.surgery._compare import check_state
from graftax.surgery._flat import to_flat
from graftax.surgery._placement import named_sharding, typed_like
from graftax.surgery._start import Start

_LAYOUT = "graftax_layout"


@dataclasses.dataclass
class _Held:
    """What Keras must not see: it rewraps an optimizer's containers, and saves what they hold.

    Attributes:
        tx: The transformation.
        keys: Each trainable variable, by its key among the parameters.
        like: The state's structure and types.
        slots: A variable for each leaf of the state.
        loaded: What `load_weights` read before there were variables to put it in.
    """

    tx: GradientTransformation
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    like: OptState = None
    slots: list[Any] = dataclasses.field(default_factory=list)
    loaded: dict[str, np.ndarray] | None = None


@keras.saving.register_keras_serializable("graftax")
class GraftaxOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """See `to_keras`."""

    def __init__(self, tx: GradientTransformation, name: str | None = None) -> None:
        # As a function, the rate gets no variable of its own, which `tx` would ignore.
        super().__init__(learning_rate=lambda: self.learning_rate, name=name)
        self._held = _Held(tx)

    def build(self, variables: Sequence[Any]) -> None:
        """Start the state, or take the one that was loaded."""
        if self.built:
            return
        held = self._held
        held.keys = {}
        for i, variable in enumerate(variables):
            held.keys[variable.path + (f"_{i}" if variable.path in held.keys else "")] = variable
        state = held.tx.init(self.params)
        held.like = jax.eval_shape(lambda same: same, state)
        if held.loaded is not None:
            self._check_layout(held.loaded)
        super().build(variables)
        for path, leaf in to_flat(state).items():
            name, layout = path.replace("/", "_"), named_sharding(leaf)
            dtype = leaf.dtype.name
            held.slots.append(self.add_variable(leaf.shape, dtype=dtype, layout=layout, name=name))
        self._assign(state)
        if held.loaded is not None:
            self.load_own_variables(held.loaded)
            held.loaded = None

    @property
    def state(self) -> OptState:
        """The transformation's state."""
        if not self.built:
            raise ValueError(
                "The optimizer has no state yet. Call fit, or "
                "model.optimizer.build(model.trainable_variables)."
            )
        values = (variable.value for variable in self._held.slots)
        return jax.tree.map(lambda like: typed_like(next(values), like), self._held.like)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":
            # Keras would first put the state's containers into classes of its own.
            self._replace_state(value)
        else:
            super().__setattr__(name, value)

    def _replace_state(self, state: OptState) -> None:
        _ = self.state
        check_state(self._held.tx, state, self.params)
        # `fit` donates the variables' arrays, and the caller may still need these.
        self._assign(jax.tree.map(jnp.copy, state))

    @property
    def learning_rate(self) -> Any:
        """The rate of the last update. It is NaN unless the state is built and has exactly one."""
        found = hyperparams(self.state, self._held.tx) if self.built else {}
        return found.get("learning_rate", jnp.asarray(jnp.nan))

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if several := [key for key in hyperparams(self.state) if key.endswith("/learning_rate")]:
            raise ValueError(
                f"The optimizer has several rates: {', '.join(several)}. Set them by name: "
                "optimizer.state = gx.set_hyperparams(optimizer.state, ...)."
            )
        self._assign(set_hyperparams(self.state, learning_rate=value))

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Refuse, because Keras does not apply the weight decay."""
        raise TypeError(
            "A graftax optimizer chooses what decays by its own mask, as in "
            "gx.adamw(rate, mask=lambda params: gx.tree.mask(params, '**/kernel'))."
        )

    @property
    def params(self) -> Params:
        """The trainable variables' values, as the transformation sees them."""
        # In the model's order. Sorted by Keras's automatic names, two instances would differ.
        return collections.OrderedDict((key, v.value) for key, v in self._held.keys.items())

    def _assign(self, state: OptState) -> None:
        for variable, value in zip(self._held.slots, to_flat(state).values(), strict=True):
            variable.assign(value)

    def _backend_update_step(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any], learning_rate: Any
    ) -> None:
        # Keras's hook for all variables at once. Those without a gradient are left out of it.
        given, held = dict(zip(map(id, trainable_variables), grads, strict=True)), self._held
        gradients = collections.OrderedDict((key, given.get(id(v))) for key, v in held.keys.items())
        params = self.params
        updates, state = held.tx.update(gradients, self.state, params)
        self._assign(state)
        for key, value in apply_updates(params, updates).items():
            if gradients[key] is not None:
                held.keys[key].assign(value)

    def _layout(self) -> int:
        """A checksum of what each variable means, as Keras loads them by position alone."""
        like, positions = self._held.like, {key: i for i, key in enumerate(self._held.keys)}
        classes = [type(part.state).__name__ for part in components(like) if part.fields]
        variants = sorted(Start(self._held.tx, self.params, shapes_only=True).variants.items())
        keys, leaves = leaves_with_keys(like)
        owners = [[positions[key] for key in path if key in positions] for path in keys]
        return zlib.crc32(repr((classes, variants, owners, [x.shape for x in leaves])).encode())

    def _check_layout(self, store: Any) -> None:
        if int(np.asarray(store[_LAYOUT])) != self._layout():
            raise ValueError(
                f"The saved optimizer state is not that of {self._held.tx!r} on this model. Load "
                "it into the optimizer that saved it, and carry its state over with gx.migrate. To "
                "start afresh, load the weights before calling compile."
            )

    def save_own_variables(self, store: Any) -> None:
        """Write the variables, and a checksum of their layout."""
        if self._held.loaded is not None:
            for key, value in self._held.loaded.items():
                store[key] = value
            return
        super().save_own_variables(store)
        if self.built:
            store[_LAYOUT] = np.int64(self._layout())

    def load_own_variables(self, store: Any) -> None:
        """Read the variables. Before `build`, where Keras would skip them, keep them for it."""
        keys = list(store.keys())
        if _LAYOUT not in keys:
            warnings.warn(
                "The file holds no state of a graftax optimizer, so none is loaded.", stacklevel=2
            )
        elif self.built:
            self._check_layout(store)
            super().load_own_variables({key: store[key] for key in keys if key != _LAYOUT})
        else:
            self._held.loaded = {key: np.array(store[key]) for key in keys}

    def get_config(self) -> dict[str, Any]:
        """A description, from which the optimizer cannot be made again."""
        return {"name": self.name, "tx": repr(self._held.tx)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """Refuse, because a transformation is code."""
        raise ValueError(
            f"A .keras file cannot rebuild {config['tx']}. Call load_model(path, compile=False), "
            "compile with gx.interop.to_keras(tx), and restore its state with load_weights(path)."
        )
