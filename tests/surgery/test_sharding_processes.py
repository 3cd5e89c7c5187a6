import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from support.compare import assert_close
from surgery import sharding_worker


@pytest.mark.full
def test_two_processes_train_save_grow_and_resume_as_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # gRPC would send even a local connection through a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(
            [sys.executable, sharding_worker.__file__, address, str(rank), tmp_path], env=env
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    want = sharding_worker.run(tmp_path / "alone", (1, 1))
    for rank in range(2):
        with np.load(tmp_path / f"{rank}.npz") as got:
            assert_close(dict(got), want)
