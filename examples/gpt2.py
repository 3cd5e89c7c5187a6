"""GPT-2 in JAX, and the text that the examples train it on."""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp

import graftax as gx

EMBEDDING = "wte.weight"


def predict(config, params, tokens):
    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    def dense(name, x):
        y = x @ params[f"{name}.weight"] + params[f"{name}.bias"]
        if f"{name}.lora_a" in params:
            y += x @ params[f"{name}.lora_a"] @ params[f"{name}.lora_b"]
        return y

    x = params[EMBEDDING][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(config["n_layer"])):
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        heads = jnp.unstack(qkv.reshape(*tokens.shape, 3, config["n_head"], -1), axis=2)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += dense(f"{block}.attn.c_proj", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params[EMBEDDING].T


def loss_of(config, params, batch):
    logits = predict(config, params, batch[:, :-1])
    return gx.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def read_text():
    """Return text to train on and text to hold out, which share no paragraph."""
    parts = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    # Topics overlap, and are wrapped for a terminal.
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in parts))
    prose = [p for p in paragraphs if len(p) > 200 and not re.search(r"--|==|\|", p)]
    return "\n".join(p for i, p in enumerate(prose) if i % 10), "\n".join(prose[::10])
