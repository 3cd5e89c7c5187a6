"""Fine-tune GPT-2 with Hugging Face's Trainer, and go on in JAX from the Trainer's checkpoint.

The default model is Hugging Face's DistilGPT2 (Apache-2.0). The text is the Python language
reference that comes with the interpreter (Python Software Foundation, PSF License).
"""

import argparse
import functools
import json
import pathlib

import jax
import numpy as np
import torch
import transformers
from gpt2 import loss_of, read_text
from matplotlib.figure import Figure

import graftax as gx

WEIGHT_DECAY = 0.01


class SaveOnce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == args.save_steps


def in_pytorch(data, args):
    """Train on all batches, save on the way, and return each step's loss."""
    # Without dropout, the two frameworks can be compared step by step.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    options = transformers.TrainingArguments(
        args.out,
        max_steps=len(data),
        per_device_train_batch_size=args.batch,
        train_sampling_strategy="sequential",
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=WEIGHT_DECAY,
        save_steps=args.steps_before,
        logging_steps=1,
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(np.concatenate(data))]

    def mean_loss(outputs, labels, **_):
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])

    trainer = transformers.Trainer(
        model, options, train_dataset=rows, compute_loss_func=mean_loss, callbacks=[SaveOnce()]
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def to_jax(weights):
    """GPT-2 keeps its matrices as JAX does. Its head is the embedding again."""
    return {n.removeprefix("transformer."): w for n, w in weights.items() if n != "lm_head.weight"}


def convert(tx, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    saved = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
    return gx.interop.from_torch(tx, model.state_dict(), saved, to_jax)


def in_jax(data, args):
    """Go on from the checkpoint, with its optimizer's state and without."""
    folder = args.out / f"checkpoint-{args.steps_before}"
    config = json.loads((folder / "config.json").read_text())

    def matrices(params):
        return {name: w.ndim > 1 for name, w in params.items()}

    # As the Trainer does it: biases and norms do not decay.
    adamw = gx.adamw(args.learning_rate, weight_decay=WEIGHT_DECAY, mask=matrices)
    tx = gx.chain(gx.clip_by_global_norm(1.0), adamw)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_of, argnums=1)(config, params, batch)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state, loss

    def train(params, state):
        for batch in data:
            params, state, loss = step(params, state, batch)
            yield float(loss)

    params, state = convert(tx, folder)
    restart = jax.tree.map(jax.numpy.copy, params)
    return {
        "JAX, from_torch": list(train(params, state)),
        "JAX, weights alone": list(train(restart, tx.init(restart))),
    }


def plot(reference, resumed, start, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps = np.arange(len(reference)) + 1
    losses.plot(steps, reference, color="0.75", linewidth=4, label="PyTorch, uninterrupted")
    for (name, own), style in zip(resumed.items(), ["-", "--"], strict=True):
        losses.plot(steps[start:], own, style, label=name)
        gaps.plot(steps[start:], np.subtract(own, reference[start:]), style)
    losses.axvline(start + 0.5, color="0.4", linewidth=0.5)
    losses.set(title="Training loss", xlabel="Step")
    gaps.set(title="Loss minus PyTorch's", xlabel="Step")
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=pathlib.Path, help="folder for the checkpoint, the plot and the figures")
    add("--model", default="distilbert/distilgpt2", help="a folder, or a name on the Hub")
    add("--steps-before", type=int, default=30)
    add("--steps-after", type=int, default=15)
    add("--batch", type=int, default=4)
    add("--length", type=int, default=32)
    add("--learning-rate", type=float, default=1e-4)
    add("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = np.array(tokenizer(read_text()[0], verbose=False)["input_ids"])
    start, shape = args.steps_before, (args.steps_before + args.steps_after, args.batch, 1)
    firsts = np.random.default_rng(args.seed).integers(len(tokens) - args.length, size=shape)
    data = tokens[firsts + np.arange(args.length + 1)]

    reference = in_pytorch(data, args)
    resumed = in_jax(data[start:], args)
    print("| Resumed in | Mean loss | Largest difference from PyTorch |")
    for name, own in ({"PyTorch": reference[start:]} | resumed).items():
        gap = np.abs(np.subtract(own, reference[start:])).max()
        print(f"| {name} | {np.mean(own):.4f} | {gap:.1e} |")
    results = {"PyTorch": reference} | resumed
    (args.out / "resume_from_pytorch.json").write_text(json.dumps(results))
    plot(reference, resumed, start, args.out / "resume_from_pytorch.png")
    return results


if __name__ == "__main__":
    main()
