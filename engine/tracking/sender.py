"""The process that copies a run folder's settings and metrics to a tracker. It needs no torch.

It follows metrics.jsonl, and notes in tracked_runs.json how far it has got. So the steps that a resumed run repeats
after a kill are not sent twice, and what an earlier launch could not send is made up for.
"""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from queue import Empty, SimpleQueue

import filelock

from diptych.engine.store.run import config_file, metrics, tracked_runs
from diptych.engine.store.run.tracked_runs import TrackedRun
from diptych.engine.tracking.services import SERVICES, Outcome, Service

POLL_SECONDS = 2.0
POLL_SPACING = 20  # a long file is read less often: polls are at least this many times their CPU time apart
RETRY_SECONDS = 60.0
ORPHAN_SECONDS = 60.0  # the longest that this process outlives the launch
ROWS_AT_ONCE = 50


def main(tracker: str, folder_name: str) -> int:
    """The exit code. The last line that it prints is shown to the user as the cause of a failure."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process; the launch says when to end
    ending: SimpleQueue[Outcome] = SimpleQueue()
    threading.Thread(target=_wait_for_the_end, args=(ending,), daemon=True).start()
    folder = Path(folder_name)
    try:
        with filelock.FileLock(folder / ".tracker.lock"):  # the sender of a killed launch may still be finishing
            _follow(tracker, folder, ending)
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0


def _follow(tracker: str, folder: Path, ending: SimpleQueue[Outcome]) -> None:
    settings = config_file.read_config(folder)
    name = (settings.get("exp_name") or folder.name).encode(errors="replace").decode()
    service = SERVICES[tracker](folder, name, settings, tracked_runs.read(folder, tracker))
    tracked_runs.write(folder, tracker, service.tracked)
    while True:
        started = time.thread_time()
        try:
            _send_new_rows(tracker, folder, service)
            pause = max(POLL_SECONDS, POLL_SPACING * (time.thread_time() - started))
        except Exception:  # a server that is down may come back
            traceback.print_exc()
            pause = RETRY_SECONDS
        try:
            outcome = ending.get(timeout=pause)
        except Empty:
            continue
        _send_new_rows(tracker, folder, service)
        service.finish(outcome)
        return


def _send_new_rows(tracker: str, folder: Path, service: Service) -> None:
    tracked = service.tracked
    rows = [row for row in metrics.read_run_rows(folder) if _is_new(row, tracked)]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        batch = rows[start : start + ROWS_AT_ONCE]
        service.log([(row["step"], _figures(row)) for row in batch])
        for row in batch:
            if metrics.is_training_row(row):
                tracked.training_step = row["step"]
            else:
                tracked.score_step = row["step"]
        tracked_runs.write(folder, tracker, tracked)


def _is_new(row: metrics.Row, tracked: TrackedRun) -> bool:
    return row["step"] > (tracked.training_step if metrics.is_training_row(row) else tracked.score_step)


def _figures(row: metrics.Row) -> dict[str, float]:
    group = "train" if metrics.is_training_row(row) else "eval"
    names = [name for name in row if name not in ("step", "format_version") and isinstance(row[name], int | float)]
    return {f"{group}/{name}": row[name] for name in names}


def _wait_for_the_end(ending: SimpleQueue[Outcome]) -> None:
    """The launch writes its outcome to our stdin. If it is killed, the pipe closes without a word."""
    word = os.read(0, 64).decode().strip()
    ending.put("finished" if word == "finished" else "stopped" if word == "stopped" else "failed")
    time.sleep(ORPHAN_SECONDS)
    os._exit(1)
