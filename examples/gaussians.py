"""Fit a photograph with 2-D Gaussians, which are cloned and pruned under `jit` as they train.

As in 3D Gaussian Splatting (Kerbl et al., 2023), Gaussians multiply where the gradient of their
position is large. Here each clone takes the row of a faint one, so shapes stay the same.

The photograph is scikit-learn's flower.jpg (https://www.flickr.com/photos/vultilion/, CC BY 2.0).
"""

import argparse
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_sample_image

import graftax as gx

tx = gx.adam(0.02, b2=0.99, eps=1e-15, track_age=True)


def load_image(size):
    square = Image.fromarray(load_sample_image("flower.jpg")[:, 100:527])
    return np.float32(square.resize((size, size), Image.Resampling.LANCZOS)) / 255


def scatter(count, rng):
    """Round, grey Gaussians at random places. The image spans -5 to 5 on both axes."""
    params = {
        "center": rng.uniform(-5, 5, (count, 2)),
        "log_scale": np.full((count, 2), np.log(5 / count**0.5)),
        "angle": rng.uniform(0, np.pi, count),
        "color": np.full((count, 3), 0.1),
    }
    return jax.tree.map(jnp.float32, params)


def render(params, size):
    pixels = (np.indices((size, size)).reshape(2, -1).T + 0.5) * 10 / size - 5
    pixels = np.float32(np.c_[pixels, np.ones(size**2)])
    cos, sin = jnp.cos(params["angle"]), jnp.sin(params["angle"])
    axes = jnp.array([[cos, sin], [-sin, cos]]) / jnp.exp(params["log_scale"].T)[:, None]
    affine = jnp.concatenate([axes, -(axes * params["center"].T).sum(1, keepdims=True)], 1)
    # A squared distance is a quadratic form in (y, x, 1), so one matrix product gives them all.
    forms = jnp.einsum("ain,ajn->ijn", affine, affine).reshape(9, -1)
    monomials = np.einsum("pi,pj->pij", pixels, pixels).reshape(-1, 9)
    distances = jnp.matmul(monomials, forms, precision="highest")
    return (jnp.exp(-distances / 2) @ params["color"]).reshape(size, size, 3)


@functools.partial(jax.jit, static_argnames="steps")
def train(params, state, image, steps):
    def loss_of(params):
        return jnp.mean((render(params, len(image)) - image) ** 2)

    def step(carry, _):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = tx.update(grads, state, params)
        return (gx.apply_updates(params, updates), state), loss

    return jax.lax.scan(step, (params, state), length=steps)


@functools.partial(jax.jit, static_argnames=("count", "moments"))
def clone_and_prune(params, state, count, moments="inherited"):
    """Replace the `count` faintest Gaussians by clones of the `count` that are pulled hardest."""
    energy = (params["color"] ** 2).sum(1) * jnp.exp(params["log_scale"].sum(1))
    kept = jnp.argsort(energy)[count:]
    # Adam already holds a running mean of each position's squared gradient.
    pull = gx.tree.get(state, "nu")["center"].sum(1)
    kept = kept[jnp.argsort(-pull[kept])]
    rows = jnp.concatenate([kept, kept[:count]])
    new = jax.tree.map(lambda p: p[rows], params)

    # A parent and its clone each cover half of its longer axis.
    side = jnp.zeros((len(rows), 1)).at[:count].set(1).at[len(kept) :].set(-1)
    longer = new["log_scale"].argmax(1)
    angle = new["angle"] + longer * jnp.pi / 2
    length = jnp.exp(new["log_scale"].max(1, keepdims=True))
    new["center"] += side * 0.6 * length * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)
    new["log_scale"] += jnp.abs(side) * jax.nn.one_hot(longer, 2) * np.log(0.7)
    new["color"] *= 0.7 ** jnp.abs(side)

    if moments == "discarded":
        return new, tx.init(new)
    if moments == "fresh":
        rows = jnp.where(side[:, 0] == 0, rows, -1)
    return new, gx.migrate(tx, state, params, new, gx.surgery.Take("*", rows))


def fit(params, image, args, edit):
    """Return the final image, and the peak signal-to-noise ratio at each step, in decibels."""
    state, losses = tx.init(params), []
    for done in range(args.rounds):
        # The last two rounds run on undisturbed.
        if 0 < done < args.rounds - 1:
            params, state = edit(params, state)
        (params, state), loss = train(params, state, image, args.steps)
        losses.append(loss)
    return np.asarray(render(params, len(image))), -10 * np.log10(np.concatenate(losses))


def plot(image, fitted, curves, path):
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=[1, 1, 2])
    for axes, title, pixels in (left, "Target", image), (middle, "Fitted, with Take", fitted):
        axes.imshow(pixels.clip(0, 1))
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    for name, curve in curves.items():
        right.plot(curve, label=name, linewidth=1)
    right.set(xlabel="Step", ylabel="PSNR (dB)")
    right.legend()
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=pathlib.Path, help="folder for the plot")
    add("--size", type=int, default=48, help="pixels a side")
    add("--gaussians", type=int, default=128)
    add("--replace", type=int, default=10, help="Gaussians to replace between rounds")
    add("--rounds", type=int, default=10)
    add("--steps", type=int, default=60, help="steps a round")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if not 0 < 2 * args.replace <= args.gaussians:
        parser.error("--replace must be at least 1, and at most half of --gaussians")
    args.out.mkdir(parents=True, exist_ok=True)

    image = load_image(args.size)
    params = scatter(args.gaussians, np.random.default_rng(args.seed))
    replace = functools.partial(clone_and_prune, count=args.replace)
    fitted, curves = {}, {}
    for name, edit in {
        "no cloning": lambda params, state: (params, state),
        "fresh optimizer": functools.partial(replace, moments="discarded"),
        "Take": replace,
        "Take, fresh rows": functools.partial(replace, moments="fresh"),
    }.items():
        fitted[name], curves[name] = fit(params, image, args, edit)
        print(f"{name}: {curves[name][-1]:.2f} dB", flush=True)
    plot(image, fitted["Take"], curves, args.out / "gaussians.png")
    return curves


if __name__ == "__main__":
    main()
