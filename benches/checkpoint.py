"""Surgery on disk: its memory, and its time against Orbax's own restore and save.

Each contender is a process of its own. `python benches/checkpoint.py 8` runs it at 8 GiB, which
takes 16 GiB of the temporary folder, and most of that in memory for Orbax.
"""

import json
import math
import os
import pathlib
import resource
import shutil
import subprocess
import sys
import tempfile
import time

import psutil

MIB = 2**20
CAP = 2048 * MIB


def checkpointer():
    """Orbax, with at most 2 GB in flight. Otherwise, it takes over twice a checkpoint's size."""
    import orbax.checkpoint as ocp

    limits = {"save_concurrent_gb": 2, "restore_concurrent_gb": 2}
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(**limits))


def make(folder, gib):
    """Weights and Adam's moments: a table to grow, one array a quarter of all, and layers."""
    import jax.numpy as jnp
    import numpy as np
    import optax

    rows = int(float(gib) * 2**30 / 3 / 4096)
    table = min(rows // 8, 2**15)
    shapes = {"embed": table, "experts": rows // 4}
    shapes |= {f"layer_{i}": (rows - table - rows // 4) // 32 for i in range(32)}
    # Longer than the compressor's window, so that it is as hard to compress as real weights are.
    noise = np.random.default_rng(0).random(2**22, np.float32)
    params = {name: jnp.asarray(np.resize(noise, (n, 1024))) for name, n in shapes.items()}
    state = optax.ScaleByAdamState(np.array(10, np.int32), params, params), optax.EmptyState()
    checkpointer().save(folder / "source", {"params": params, "opt_state": state})
    return {"changed": (table + 128) * 4096, "largest": shapes["experts"] * 4096}


def grow(p):
    import jax.numpy as jnp

    return {**p, "embed": jnp.concatenate([p["embed"], jnp.tile(p["embed"].mean(0), (128, 1))])}


def work(name, folder):
    """One contender's seconds after its imports, and its peak memory above the idle process."""
    import jax.numpy as jnp

    import graftax as gx

    orbax = checkpointer()
    jnp.zeros(1).block_until_ready()
    idle, start, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    if name == "orbax":
        orbax.save(folder / "target", orbax.restore(folder / "source"))
    else:
        gx.checkpoint.graft(folder / "source", folder / "target", grow)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "cpu": cpu, "above": peak - idle, "peak": peak}


def apart(*words, cap=math.inf):
    """Run this file in a new process, which is killed if its resident memory passes `cap`."""
    with psutil.Popen(
        [sys.executable, __file__, *map(str, words)], stdout=subprocess.PIPE
    ) as child:
        while child.poll() is None:
            if child.memory_info().rss > cap or psutil.virtual_memory().available < CAP:
                child.kill()
                raise MemoryError(f"{words[0]} passed the cap, or memory ran short.")
            time.sleep(0.02)
        return json.loads(child.stdout.read())


def command(*words):
    """The seconds and the CPU time of the command, from start to end: the best of three."""
    found = []
    for _ in range(3):
        start, before = time.perf_counter(), sum(os.times()[2:4])
        subprocess.run([sys.executable, "-m", "graftax", *words], check=True, capture_output=True)
        found.append((time.perf_counter() - start, sum(os.times()[2:4]) - before))
    return min(found)


def measured(gib):
    """The figures of each contender."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        found = {"sizes": apart("make", folder, gib)}
        paths, change = (folder / "source", folder / "target"), f"--change={__file__}:grow"
        found["inspect"] = command("inspect", paths[0])
        found["plan"] = command("graft", *paths, change, "--dry-run")
        for contender in "graft", "orbax":
            os.sync()
            found[contender] = apart(
                contender, folder, cap=math.inf if contender == "orbax" else CAP
            )
            shutil.rmtree(folder / "target", ignore_errors=True)
        return found


def rows(gib=0.8):
    from harness import Row

    found = measured(gib)
    sizes, ours, theirs = (found[name] for name in ("sizes", "graft", "orbax"))
    work = f"Grow a table in a checkpoint of {gib:g} GiB"
    detail = (
        f"the table has {sizes['changed'] / MIB:.0f} MiB, the largest array "
        f"{sizes['largest'] / MIB:.0f}; peak {ours['peak'] / MIB:.0f} MiB under a cap of 2 GiB; "
        f"Orbax takes {theirs['above'] / MIB:,.0f} MiB"
    )
    most = round(256 + 3 * sizes["changed"] / MIB)
    yield Row(f"{work}: memory above idle", ours["above"] / MIB, " MiB", detail, at_most=most)
    detail = "; ".join(
        f"{ours[key]:.1f} s against {theirs[key]:.1f} s {what}"
        for key, what in {"seconds": "on the clock", "cpu": "of CPU time"}.items()
    )
    ratio = ours["seconds"] / theirs["seconds"]
    yield Row(f"{work}: time over Orbax's restore and save", ratio, detail=detail, at_most=1.5)
    for name, title in ("inspect", "Inspect"), ("plan", "Dry run on"):
        seconds, cpu = found[name]
        yield Row(f"{title} {gib:g} GiB", seconds, " s", f"{cpu:.1f} s of CPU time", at_most=3)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make", folder, gib]:
            print(json.dumps(make(pathlib.Path(folder), gib)))
        case [name, folder]:
            print(json.dumps(work(name, pathlib.Path(folder))))
        case sizes:
            for row in rows(*map(float, sizes)):
                print(row, flush=True)
