"""Gradient transformations for JAX whose state can be read, edited and carried over."""

from graftax import schedules, slots, surgery, tree, tree_utils
from graftax._core.apply import apply_updates
from graftax._core.errors import PrecisionWarning
from graftax._core.masks import MaskedState
from graftax._core.numerics import safe_increment
from graftax._core.stateless import identity, set_to_zero
from graftax._core.types import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskedNode,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    Schedule,
    Updates,
    init_empty_state,
)
from graftax.combinators._chain import chain, named_chain
from graftax.combinators._hyperparams import hyperparams, set_hyperparams
from graftax.combinators._inject import (
    InjectHyperparamsState,
    InjectStatefulHyperparamsState,
    WrappedSchedule,
    inject_hyperparams,
)
from graftax.combinators._parallel import ParallelState, parallel
from graftax.combinators._partition import PartitionState, masked, partition
from graftax.combinators._step import set_step_count, step_count
from graftax.optimizers._adam import adam, adamw, nadam, nadamw
from graftax.optimizers._rmsprop import adafactor, rmsprop
from graftax.optimizers._sgd import lars, noisy_sgd, sgd
from graftax.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
)
from graftax.surgery import migrate, plan_migration
from graftax.transforms._adam import ScaleByAdamState, scale_by_adam
from graftax.transforms._clip import clip, clip_by_block_rms, clip_by_global_norm, global_norm
from graftax.transforms._decay import add_decayed_weights
from graftax.transforms._factored import FactoredState, scale_by_factored_rms
from graftax.transforms._layerwise import (
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from graftax.transforms._momentum import EmaState, TraceState, ema, trace
from graftax.transforms._noise import AddNoiseState, add_noise
from graftax.transforms._rms import (
    ScaleByRmsState,
    ScaleByRStdDevState,
    scale_by_rms,
    scale_by_stddev,
)
from graftax.transforms._scale import (
    ScaleByScheduleState,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
)

__all__ = [
    "AddNoiseState",
    "EmaState",
    "EmptyState",
    "FactoredState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "MaskOrFn",
    "MaskedNode",
    "MaskedState",
    "OptState",
    "ParallelState",
    "Params",
    "PartitionState",
    "PrecisionWarning",
    "ScalarOrSchedule",
    "ScaleByAdamState",
    "ScaleByRStdDevState",
    "ScaleByRmsState",
    "ScaleByScheduleState",
    "Schedule",
    "TraceState",
    "Updates",
    "WrappedSchedule",
    "adafactor",
    "adam",
    "adamw",
    "add_decayed_weights",
    "add_noise",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "ema",
    "exponential_decay",
    "global_norm",
    "hyperparams",
    "identity",
    "init_empty_state",
    "inject_hyperparams",
    "join_schedules",
    "lars",
    "linear_onecycle_schedule",
    "linear_schedule",
    "masked",
    "migrate",
    "nadam",
    "nadamw",
    "named_chain",
    "noisy_sgd",
    "parallel",
    "partition",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "plan_migration",
    "polynomial_schedule",
    "rmsprop",
    "safe_increment",
    "scale",
    "scale_by_adam",
    "scale_by_factored_rms",
    "scale_by_learning_rate",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_rms",
    "scale_by_schedule",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "schedules",
    "set_hyperparams",
    "set_step_count",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "slots",
    "step_count",
    "surgery",
    "trace",
    "tree",
    "tree_utils",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
]
