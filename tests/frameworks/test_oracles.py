"""Optimizers against PyTorch's, and against their authors' own packages."""

import functools

import adabelief_pytorch
import dadaptation
import dog
import jax
import madgrad
import momo
import numpy as np
import parameterfree
import prodigyopt
import pytest
import schedulefree
import torch
from torch import optim

import graftax as gx
from support import oracle
from support.catalog import lookup
from support.oracle import assert_same_path, minibatch, path_of


@pytest.fixture(autouse=True)
def _float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


def torch_path(make, problem=minibatch, steps=oracle.STEPS, rate=None):
    """`path_of`, for a PyTorch optimizer. `rate` is a schedule of its learning rate."""
    params = {k: torch.nn.Parameter(torch.tensor(p)) for k, p in oracle.start().items()}
    optimizer, path = make(list(params.values())), []
    if hasattr(optimizer, "train"):
        optimizer.train()

    def arrays():
        return {k: p.detach().numpy() for k, p in params.items()}

    def closure(step):
        value, grads = problem(arrays(), step)
        for k, p in params.items():
            p.grad = torch.tensor(grads[k])
        return torch.tensor(value)

    for step in range(steps):
        if rate:
            optimizer.param_groups[0]["lr"] = rate(step)
        closure(step)
        optimizer.step(functools.partial(closure, step))
        path.append(oracle.moved(arrays()))
    return np.array(path)


def case(name, ours, cls, theirs, rtol=1e-9):
    return pytest.param(name, ours, cls, theirs, rtol, id=name)


def options(**given):
    return given


RATE, LR = {"learning_rate": 0.1}, {"lr": 0.1}
ADAM = options(**RATE, b1=0.8, b2=0.95, eps=1e-3)
BETAS = options(**LR, betas=(0.8, 0.95), eps=1e-3)
DECAY = {"weight_decay": 0.1}
# Every later step then has the momentum b1, where PyTorch would warm it up.
STEADY = {"momentum_decay": 1e9}
FREE = options(betas=(0.8, 0.95), eps=1e-3, **DECAY)
DECOUPLED = options(d0=0.01, decouple=True, use_bias_correction=True)
RPROP = options(learning_rate=0.1, min_step_size=0.01, max_step_size=0.2)
BOUND = options(lower_bound=0.5, weight_decay=0.01)
LB = options(lb=0.5, weight_decay=0.01)

CASES = [
    case(
        "adabelief",
        ADAM | DECAY | {"eps_root": 1e-3},
        adabelief_pytorch.AdaBelief,
        BETAS | DECAY | options(rectify=False, print_change_log=False),
    ),
    case("adadelta", RATE | DECAY | {"eps": 0.1}, optim.Adadelta, LR | DECAY | {"eps": 0.1}),
    case(
        "adagrad",
        RATE | {"eps": 0.0},
        optim.Adagrad,
        LR | options(eps=0.0, initial_accumulator_value=0.1),
    ),
    # The decay of the averages is a float32 number.
    case(
        "adafactor",
        options(learning_rate=0.05, min_dim_size_to_factor=2),
        optim.Adafactor,
        options(lr=0.05, eps=(1e-30, 1e-3)),
        1e-6,
    ),
    case("adam", ADAM, optim.Adam, BETAS),
    case("adamax", ADAM, optim.Adamax, BETAS),
    case("adamw", ADAM | DECAY, optim.AdamW, BETAS | DECAY),
    case("nadam", ADAM, optim.NAdam, BETAS | STEADY),
    case(
        "nadamw",
        ADAM | DECAY,
        optim.NAdam,
        BETAS | STEADY | DECAY | {"decoupled_weight_decay": True},
    ),
    case("radam", ADAM | {"eps": 0.0}, optim.RAdam, BETAS | {"eps": 0.0}),
    case(
        "rmsprop",
        RATE | options(eps=1e-3, eps_in_sqrt=False),
        optim.RMSprop,
        LR | options(alpha=0.9, eps=1e-3),
    ),
    case(
        "rmsprop",
        RATE | options(eps=1e-3, eps_in_sqrt=False, centered=True, momentum=0.5),
        optim.RMSprop,
        LR | options(alpha=0.9, eps=1e-3, centered=True, momentum=0.5),
    ),
    case("rprop", RPROP, optim.Rprop, LR | {"step_sizes": (0.01, 0.2)}),
    case("sgd", RATE, optim.SGD, LR),
    case("sgd", RATE | {"momentum": 0.9}, optim.SGD, LR | {"momentum": 0.9}),
    case(
        "sgd",
        RATE | options(momentum=0.9, nesterov=True),
        optim.SGD,
        LR | options(momentum=0.9, nesterov=True),
    ),
    case("contrib.cocob", DECAY | {"alpha": 10}, parameterfree.COCOB, DECAY | {"alpha": 10}),
    case(
        "contrib.dadapt_adamw", FREE | {"estim_lr0": 0.01}, dadaptation.DAdaptAdam, FREE | DECOUPLED
    ),
    case(
        "contrib.dog",
        DECAY | options(init_step=("heuristic", 0.01), eps=1e-3),
        dog.DoG,
        DECAY | options(reps_rel=0.01, eps=1e-3),
    ),
    # The weight of a step is a float32 number.
    case("contrib.madgrad", RATE | DECAY, madgrad.MADGRAD, LR | DECAY, 1e-6),
    case("contrib.momo", BOUND, momo.Momo, LB),
    case("contrib.momo", BOUND | {"adapt_lower_bound": True}, momo.Momo, LB | {"use_fstar": True}),
    case("contrib.momo_adam", BOUND | {"learning_rate": 1.0}, momo.MomoAdam, LB | {"lr": 1.0}),
    case(
        "contrib.momo_adam",
        BOUND | options(learning_rate=1.0, adapt_lower_bound=True),
        momo.MomoAdam,
        LB | options(lr=1.0, use_fstar=True),
    ),
    case("contrib.prodigy", FREE | {"estim_lr0": 0.01}, prodigyopt.Prodigy, FREE | DECOUPLED),
    case(
        "contrib.prodigy",
        FREE | options(estim_lr0=0.01, safeguard_warmup=True, estim_lr_coef=0.5, beta3=0.9),
        prodigyopt.Prodigy,
        FREE | DECOUPLED | options(safeguard_warmup=True, d_coef=0.5, beta3=0.9),
    ),
    case("contrib.schedule_free_sgd", RATE | DECAY, schedulefree.SGDScheduleFree, LR | DECAY),
    case(
        "contrib.schedule_free_adamw", ADAM | DECAY, schedulefree.AdamWScheduleFree, BETAS | DECAY
    ),
]


@pytest.mark.parametrize(("name", "ours", "cls", "theirs", "rtol"), CASES)
def test_the_path_is_the_oracle_s(name, ours, cls, theirs, rtol):
    want = torch_path(functools.partial(cls, **theirs))
    assert_same_path(path_of(lookup(gx, name)(**ours)), want, rtol)


def test_schedule_free_weighs_each_step_by_its_own_rate():
    def rate(step):
        return 0.02 * (step % 8 + 1)

    tx = gx.contrib.schedule_free(gx.sgd(rate), rate, 0.8, 1.5)
    theirs = functools.partial(schedulefree.SGDScheduleFree, momentum=0.8, weight_lr_power=1.5)
    assert_same_path(path_of(tx), torch_path(theirs, rate=rate))


def test_a_schedule_free_warm_up_is_the_authors_after_one_step_at_rate_zero():
    def later(params, step):
        return minibatch(params, step + 1)

    ours = path_of(gx.contrib.schedule_free_sgd(0.2, warmup_steps=4), steps=oracle.STEPS + 1)
    theirs = functools.partial(schedulefree.SGDScheduleFree, lr=0.2, warmup_steps=4)
    assert_same_path(ours[1:], torch_path(theirs, later))


def bowl(params, step):
    """So shallow that both libraries take the whole first step."""
    value, grads = minibatch(params, 0)
    return value / 32, {k: g / 32 for k, g in grads.items()}


def jolted(params, step):
    """The bowl, with gradients that turn against the parameters' change now and then."""
    value, grads = bowl(params, step)
    return value, {k: g * (4 if step % 4 == 2 else 1) for k, g in grads.items()}


@pytest.mark.parametrize(("problem", "memory"), [(bowl, 3), (jolted, 9)])
def test_lbfgs_takes_pytorch_s_steps(problem, memory):
    # Later the bowl is solved, and PyTorch skips any curvature below 1e-10.
    want = torch_path(functools.partial(optim.LBFGS, max_iter=1, history_size=memory), problem, 9)
    assert_same_path(path_of(gx.lbfgs(1.0, memory, linesearch=None), problem, 9), want)
    points = oracle.as_vector(oracle.start()) + want
    slopes = [oracle.as_vector(problem(oracle.as_tree(x), t)[1]) for t, x in enumerate(points, 1)]
    curvatures = np.sum(np.diff(points, axis=0) * np.diff(slopes, axis=0), 1)
    assert np.any(curvatures[:-1] < 0) == (problem is jolted)


def test_muon_is_pytorch_s_to_the_precision_of_its_bfloat16_iteration():
    def fixed(params, step):
        return minibatch(oracle.start(), step)

    def theirs(params):
        options = {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
        return optim.Muon(params[1:], 0.1, **DECAY, **options)

    tx = gx.contrib.muon(0.1, **DECAY, nesterov=False, consistent_rms=0.2, adam_learning_rate=0.0)
    assert_same_path(path_of(tx, fixed), torch_path(theirs, fixed), 0.05)


def test_lazy_adam_is_pytorch_s_sparse_adam():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(9, 2))
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    # The two add eps at different places.
    optimizer = optim.SparseAdam(theirs.parameters(), 0.1, (0.8, 0.95), eps=1e-30)
    with jax.enable_x64():
        tx = gx.lazy(gx.adam(0.1, 0.8, 0.95, eps=0.0))
        state = tx.init(table)
        for tokens in rng.integers(0, 9, (12, 2, 2)):
            optimizer.zero_grad()
            theirs(torch.tensor(tokens)).sin().sum().backward()
            optimizer.step()
            updates, state = tx.update(gx.Rows(tokens, np.cos(table[tokens])), state, table)
            table = gx.apply_updates(table, updates)
    np.testing.assert_allclose(table, theirs.weight.detach(), rtol=1e-9)


def test_the_manual_names_these_oracles():
    tested = {name: cls for name, _, cls, _, _ in (case.values for case in CASES)}
    tested |= {"lbfgs": optim.LBFGS, "contrib.schedule_free": schedulefree.SGDScheduleFree}
    listed = {k: v for k, v in oracle.documented_oracles().items() if not v.startswith("NumPy")}
    assert listed.keys() == tested.keys()
    for name, cls in tested.items():
        package = cls.__module__.partition(".")[0]
        assert package.partition("_")[0] in listed[name].lower(), name
