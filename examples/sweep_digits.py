"""Train the first ten settings of the ranked list in one compiled run, beside default Adam.

The data is scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set
(E. Alpaydin and C. Kaynak, 1998).
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import graftax as gx

WIDTH, BATCH, EVALUATIONS = 128, 64, 40


def predict(params, x):
    hidden = jax.nn.relu(x @ params["hidden"] + params["hidden_bias"])
    return hidden @ params["head"] + params["head_bias"]


def loss_of(params, x, y):
    return gx.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()


def trainer(steps, seed):
    """A function from an optimizer to its validation losses and accuracies."""
    rng = np.random.default_rng(seed)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, test_size=0.25, random_state=0, stratify=labels)
    x, x_val, y, y_val = map(jnp.asarray, parts)
    batches = rng.integers(len(x), size=(EVALUATIONS, steps // EVALUATIONS, BATCH))
    params = {
        "hidden": jnp.asarray(rng.normal(scale=64**-0.5, size=(64, WIDTH))),
        "hidden_bias": jnp.zeros(WIDTH),
        "head": jnp.asarray(rng.normal(scale=WIDTH**-0.5, size=(WIDTH, 10))),
        "head_bias": jnp.zeros(10),
    }

    def train(tx):
        def step(carry, batch):
            params, state = carry
            updates, state = tx.update(jax.grad(loss_of)(params, x[batch], y[batch]), state, params)
            return (gx.apply_updates(params, updates), state), None

        def stretch(carry, batches):
            carry, _ = jax.lax.scan(step, carry, batches)
            right = predict(carry[0], x_val).argmax(-1) == y_val
            return carry, (loss_of(carry[0], x_val, y_val), right.mean())

        return jax.lax.scan(stretch, (params, tx.init(params)), batches)[1]

    return train


def plot(curves, steps, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    at = np.linspace(0, steps, EVALUATIONS + 1)[1:]
    for name, (losses, _) in curves.items():
        style = {"color": "black", "linestyle": "--"} if name == "Adam" else {"linewidth": 1}
        axes.semilogy(at, losses, label=name, **style)
    axes.set(xlabel="step", ylabel="validation loss")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=pathlib.Path, help="folder for the plot")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.steps < 1 or args.steps % EVALUATIONS:
        parser.error(f"--steps must be a positive multiple of {EVALUATIONS}")
    args.out.mkdir(parents=True, exist_ok=True)

    train = trainer(args.steps, args.seed)
    sweep = jax.jit(jax.vmap(lambda idx: train(gx.opt_list.optimizer_for_idx(idx, args.steps))))
    losses, accuracies = sweep(jnp.arange(10))
    curves = {f"idx {i}": (losses[i], accuracies[i]) for i in range(10)}
    curves["Adam"] = train(gx.adam(1e-3))
    for name, (loss, accuracy) in curves.items():
        print(f"{name:6} loss {loss[-1]:.4f}, at best {loss.min():.4f}; {accuracy[-1]:.1%} right")
    plot(curves, args.steps, args.out / "sweep_digits.png")
    return curves


if __name__ == "__main__":
    main()
