"""Two torchrun nodes in network namespaces of their own lose their link, and finish after it returns.

    sudo python benchmarks/two_nodes.py [--shared]

Needs Linux and iproute2. The namespaces are joined to each other and to nothing else. Each node runs its command again
when it fails, as a scheduler would. Without --shared, each has a run folder of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measure

FLAGS = "--model ws_mini4 --bs 16 --max_steps 300 --log_every 1 --save_every 20 --eval_images 100 --timeout 10"
NAMES = [f"diptych{os.getpid()}n{node}" for node in (0, 1)]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]
OUTAGE_SECONDS, ATTEMPTS = 30, 8


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def run_node(node: int, folder: Path, log: Path) -> int:
    """The number of launches that it took."""
    command = ["ip", "netns", "exec", NAMES[node], sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
    command += ["--node-rank", str(node), "--master-addr", ADDRESSES[0], "--rdzv-conf", "timeout=60"]
    command += [measure.MAIN[1], "--exp_dir", str(folder), *FLAGS.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "link0", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    for attempt in range(1, ATTEMPTS + 1):
        with open(log, "a") as file:
            if subprocess.run(command, stdout=file, stderr=file, env=environment).returncode == 0:
                return attempt
    raise SystemExit(log.read_text()[-3000:])


def train(top: Path, shared: bool, cut: bool) -> Path:
    top.mkdir()
    folders, logs = [top / "run0", top / ("run0" if shared else "run1")], [top / "0.log", top / "1.log"]
    with ThreadPoolExecutor() as pool:
        nodes = [pool.submit(run_node, node, folders[node], logs[node]) for node in (0, 1)]
        if cut:
            rows = folders[0] / "metrics.jsonl"
            while not nodes[0].done() and not (rows.exists() and rows.read_text().count("\n") > 70):
                time.sleep(0.05)
            ip(f"-n {NAMES[1]} link set link0 down")
            time.sleep(OUTAGE_SECONDS)
            ip(f"-n {NAMES[1]} link set link0 up")
        launches = [node.result() for node in nodes]
    lines = [line for log in logs for line in log.read_text().splitlines() if "Lost contact" in line or "Resum" in line]
    print(f"{top.name}: launches {launches}", *lines, sep="\n")
    if cut and min(launches) < 2:
        raise SystemExit("The outage did not interrupt the run.")
    return folders[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", action="store_true")
    shared = parser.parse_args().shared
    try:
        for name in NAMES:
            ip(f"netns add {name}")
        ip(f"-n {NAMES[0]} link add link0 type veth peer name link0 netns {NAMES[1]}")
        for name, address in zip(NAMES, ADDRESSES):
            for words in (f"addr add {address}/24 dev link0", "link set lo up", "link set link0 up"):
                ip(f"-n {name} {words}")
        with tempfile.TemporaryDirectory() as top:
            measure.require_same_run(train(Path(top, "unbroken"), shared, False), train(Path(top, "cut"), shared, True))
        print("The run that lost its link ends with the same bits and the same logged losses.")
    finally:
        for name in NAMES:
            subprocess.run(["ip", "netns", "delete", name])


if __name__ == "__main__":
    main()
