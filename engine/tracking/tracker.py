"""The training process's side of --tracker: it starts a sender, and tells it how the launch ended.

The tracker's library is only ever imported in that other process (`sender.py`). So it cannot stop or block training,
change this process's streams, signal handlers or random state, or touch a run that the user has open.
"""

import contextlib
import importlib.util
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

from diptych.configs.errors import UserError
from diptych.engine.tracking.services import Outcome

log = logging.getLogger("diptych")

LOG_NAME = "tracker_log.txt"
CLOSING_SECONDS = 30.0  # the longest that the end of a launch waits for the sender

_CHECKOUT = Path(__file__).resolve().parents[2] / "checkout.py"  # it makes `diptych` mean this copy, installed or not
_START_SENDER = (
    "import runpy, sys; runpy.run_path(sys.argv[1])['register_package'](); "
    "from diptych.engine.tracking.sender import main; sys.exit(main(*sys.argv[2:]))"
)
# These would tie the sender to the wandb run that the user has open.
_NOT_INHERITED = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID")


def check_tracker_installed(tracker: str) -> None:
    """Imports nothing."""
    packages = {"none": {}, "wandb": {"wandb": "wandb"}, "mlflow": {"mlflow": "mlflow-skinny"}}[tracker]
    if tracker == "mlflow" and (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite").startswith("sqlite"):
        packages |= {"sqlalchemy": "sqlalchemy", "alembic": "alembic"}  # for mlflow's default, a local database
    if missing := [package for module, package in packages.items() if not _is_installed(module)]:
        raise UserError(
            f"--tracker {tracker} needs a library that is not installed. Run `pip install {' '.join(missing)}`, "
            "or give --tracker none."
        )


def _is_installed(module: str) -> bool:
    """A folder of logs named `wandb` is found too, but as a package without an origin."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


class Tracker:
    """For the master alone. Every failure becomes one warning."""

    def __init__(self, name: str, folder: Path, timeout: float) -> None:
        self.name = name
        self.log_path = folder / LOG_NAME
        self.patience = min(CLOSING_SECONDS, timeout / 2)  # the other ranks wait for this one for `timeout` seconds
        self.sender: subprocess.Popen[bytes] | None = None
        try:
            with self.log_path.open("ab") as messages:
                self.sender = subprocess.Popen(
                    # -P keeps the user's own modules in the working directory from being imported.
                    [sys.executable, "-P", "-c", _START_SENDER, _CHECKOUT, name, folder.absolute()],
                    env={key: value for key, value in os.environ.items() if key not in _NOT_INHERITED},
                    stdin=subprocess.PIPE,
                    stdout=messages,
                    stderr=messages,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
        except OSError as error:
            self._warn(f"could not be started ({error})")
        else:
            log.info(f"Settings and metrics also go to {name}. Its messages are in {self.log_path}")

    def warn_if_failed(self) -> None:
        if self.sender and self.sender.poll() is not None:
            self.close("failed")

    def close(self, outcome: Outcome) -> None:
        sender, self.sender = self.sender, None
        if sender is None:
            return
        try:
            sender.communicate(f"{outcome}\n".encode(), timeout=self.patience)
            if sender.returncode:
                self._warn(f"failed ({self._last_message()})")
        except subprocess.TimeoutExpired:
            self._warn(f"did not finish within {self.patience:.0f} s")
        finally:
            if sender.poll() is None:
                _kill_with_its_children(sender)

    def _last_message(self) -> str:
        with contextlib.suppress(OSError, IndexError):
            return self.log_path.read_text(errors="replace").strip().splitlines()[-1]
        return "without a message"

    def _warn(self, what: str) -> None:
        log.warning(
            f"The tracker {self.name} {what}. Training is not affected, and metrics.jsonl has every row. "
            f"See {self.log_path}"
        )


def _kill_with_its_children(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it has just ended; macOS raises the second
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()
