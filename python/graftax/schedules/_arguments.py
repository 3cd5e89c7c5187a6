"""Annotations that several families of schedules share."""

from typing import Annotated, TypeAlias

import numpy as np
from jax.typing import ArrayLike

from graftax._core.factory.arguments import Rule

STEPS = Rule("a number of steps", lambda x: ~np.isnan(x), injectable=False)
FACTOR = Rule("finite and at least 0", lambda x: np.isfinite(x) & (x >= 0))

# Fractions are allowed, because lengths are often computed, as in `0.1 * total`.
Steps: TypeAlias = Annotated[float, STEPS]
PositiveSteps: TypeAlias = Annotated[
    float, Rule("a number of steps above 0", lambda x: x > 0, injectable=False)
]
Factor: TypeAlias = Annotated[ArrayLike, FACTOR]
RealOrInfinite: TypeAlias = Annotated[ArrayLike, Rule("a number", lambda x: ~np.isnan(x))]
