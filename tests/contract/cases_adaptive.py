import jax

import graftax as gx
from support.catalog import CORRECTED, SCHEDULE, Case, call, matrices

SLOW_DECAY = gx.linear_schedule(0.9, 0.99, 10)
RISING = gx.linear_schedule(0.5, 2.0, 10)
BAD_BETAS = {"betas": (0.9, 1.0)}


def with_loss(loss, params):
    value, grads = jax.value_and_grad(loss, allow_int=True)(params)
    return grads, {"value": value}


def contrib(name, *args, **kwargs):
    return call(f"contrib.{name}", *args, **kwargs)


CASES = [
    Case(contrib("scale_by_acprop", 0.5, 0.9, eps=0.1, eps_root=1e-3), exempt=CORRECTED),
    Case(contrib("acprop", 0.02, weight_decay=0.1, mask=matrices), exempt=CORRECTED),
    Case(contrib("scale_by_ademamix", 0.5, 0.9, 0.95, 0.5, eps_root=1e-3)),
    Case(contrib("ademamix", 0.05, b3=SLOW_DECAY, alpha=RISING, weight_decay=0.1, mask=matrices)),
    Case(contrib("scale_by_simplified_ademamix", 0.5, 0.9, eps=0.1, eps_root=1e-3)),
    Case(contrib("simplified_ademamix", 0.01, alpha=RISING, weight_decay=0.1, mask=matrices)),
    Case(contrib("scale_by_adopt", 0.5, 0.9, 0.5, nesterov=True, use_clipping=False)),
    Case(contrib("adopt", 0.1), bad={"clip_value_fn": 1.0}),
    Case(contrib("scale_by_cocob", 10.0, 1e-3)),
    Case(contrib("cocob", SCHEDULE, weight_decay=0.1, mask=matrices)),
    Case(contrib("scale_by_madgrad", SCHEDULE, 0.5, 1e-3)),
    Case(contrib("madgrad", 0.05, weight_decay=0.1)),
    Case(contrib("dog", 0.5, ("heuristic", 0.02), 1e-3, 0.1, matrices), bad={"init_step": 0.1}),
    Case(contrib("dowg", 0.5, 0.05, weight_decay=0.1, mask=matrices)),
    Case(contrib("dadapt_adamw", RISING, (0.8, 0.99), 1e-3, 0.01, 0.1, matrices), bad=BAD_BETAS),
    Case(
        contrib("prodigy", RISING, estim_lr0=0.01, weight_decay=0.1, weight_decay_mask=matrices),
        bad=BAD_BETAS,
    ),
    Case(contrib("mechanize", call("sgd", 0.1, momentum=0.5), 0.1, 1e-6, 0.5, 3)),
    Case(contrib("momo", RISING, 0.5, -0.1), feed=with_loss),
    Case(
        contrib("momo_adam", 0.3, weight_decay=0.01, adapt_lower_bound=True),
        feed=with_loss,
        exempt=CORRECTED,
    ),
    Case(contrib("reduce_on_plateau", 0.5, 2, 0.01, 0.01, 1, 2, 0.3), feed=with_loss),
    Case(contrib("schedule_free", call("sgd", SCHEDULE), 0.1, 0.8, 1.5)),
    Case(contrib("schedule_free_sgd", 0.25, 4, weight_decay=0.1), exempt=CORRECTED),
    Case(contrib("schedule_free_adamw", 0.1, b2=0.99, weight_decay=0.1)),
]
