"""A ranked list of 1,000 optimizer settings, to try in turn in place of a hyperparameter search.

The settings are those of Metz et al., 2020, "Using a thousand optimization tasks to learn
hyperparameter search strategies" (arXiv:2002.11887), in their published order.
"""

from graftax.opt_list._family import nadamw_cosine, optimizer_for_idx
from graftax.opt_list._nadamw import scale_by_nadamw
from graftax.opt_list._schedule import warmup_hold_cosine_schedule
from graftax.opt_list._table import Config, config

__all__ = [
    "Config",
    "config",
    "nadamw_cosine",
    "optimizer_for_idx",
    "scale_by_nadamw",
    "warmup_hold_cosine_schedule",
]
