"""Running a module in two processes under torchrun, over loopback."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from rollhouse.errors import TrainingError


def in_two_processes(module: str, *words: object) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    work = ["-m", module, *map(str, words)]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = str(Path(__file__).parent.parent)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    if subprocess.run([*launcher, *work], env=os.environ | env).returncode:
        raise TrainingError(f"torchrun {shlex.join(work)} failed")
