"""Two torchrun nodes on loopback lose a rank, first on one node and then on the other, and finish by themselves.

    python benchmarks/node_restarts.py

Each node is started once, with --max-restarts. Nothing but torchrun starts a rank again.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
import psutil
from faults import PATIENCE, processes_of, wait_until

FLAGS = "--model ws_mini4 --input_size 16 --bs 8 --max_steps 150 --log_every 1 --save_every 10 --eval_images 100"
ROWS_BETWEEN_KILLS = 40


def train(folder: Path, victims: list[int]) -> None:
    """`victims` are the nodes whose rank is killed, in turn."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--max-restarts", "5"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1"]
    command += [measure.MAIN[1], "--exp_dir", str(folder), *FLAGS.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    log, rows = folder.with_suffix(".log"), folder / "metrics.jsonl"
    with log.open("w") as file:
        nodes = [subprocess.Popen(command, stdout=file, stderr=file, env=environment) for _ in range(2)]
    try:
        for number, victim in enumerate(victims, 1):
            goal = number * ROWS_BETWEEN_KILLS
            wait_until(lambda goal=goal: rows.exists() and rows.read_text().count("\n") >= goal, f"step {goal}")
            psutil.Process(nodes[victim].pid).children()[0].kill()
        if any(node.wait(PATIENCE) for node in nodes):
            raise SystemExit(log.read_text()[-3000:])
    finally:
        for process in processes_of(folder):
            process.kill()
    if log.read_text().count("Resuming at step") < len(victims):
        raise SystemExit("The kills did not interrupt the run.")


def main() -> None:
    with tempfile.TemporaryDirectory() as top:
        train(Path(top, "unbroken"), victims=[])
        train(Path(top, "killed"), victims=[0, 1])
        measure.require_same_run(Path(top, "unbroken"), Path(top, "killed"))
    print("After a rank was killed on each node, the job finished with the same bits and the same logged losses.")


if __name__ == "__main__":
    main()
