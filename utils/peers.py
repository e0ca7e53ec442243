"""How a launch of several ranks ends when something goes wrong: with one message, which names a lost rank, and soon."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from diptych import dist
from diptych.configs.errors import Interrupted, UserError

log = logging.getLogger("diptych")

ROLL_CALL_SECONDS = 3.0
PULSE_SECONDS = 1.0
STUCK_SECONDS = 15.0  # that a rank gets to end by itself, once another is gone
RUNNING, ENDED_WITH_THE_OTHERS, FAILED = range(3)


def say_once(message: str, say: Callable[[str], None]) -> None:
    """For an error that any number of ranks may share. They linger, since torchrun kills all when one exits."""
    store, first = dist.get_store(), True
    with contextlib.suppress(RuntimeError, AttributeError):
        first = store.add(f"said/{message}".encode(errors="replace").decode(), 1) == 1
    if first:
        say(message)
    with contextlib.suppress(RuntimeError, AttributeError):
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        store.add("leaving", 1)
        while store.add("leaving", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.1 * dist.is_master())  # without torchrun, the store is the master's


@contextlib.contextmanager
def naming_lost_peers() -> Iterator[None]:
    """Turn a failed collective into a PeerError that names the ranks which do not answer a roll call."""
    try:
        yield
    except RuntimeError as error:
        if not dist.is_link_error(error):
            raise
        is_nccl = "nccl" in str(error).lower()  # whose first line is always the same, and whose last has the cause
        cause = " ".join(str(error).split())[-600:] if is_nccl else str(error).splitlines()[0].rpartition("] ")[2][:160]
        raise dist.PeerError(_lost_contact(cause)) from error


@contextlib.contextmanager
def ending_without_peers() -> Iterator[None]:
    """A GPU waits for a dead rank until NCCL's timeout, and so does any call that waits for the GPU. Nothing is raised.

    So a thread keeps in touch with the other ranks, and ends this process if one is gone. A checkpoint is replaced in
    one step, so it stays whole.
    """
    if dist.get_world_size() == 1:
        yield
        return
    done, ending = threading.Event(), ENDED_WITH_THE_OTHERS

    def watch() -> None:
        try:
            while (state := dist.pulse(ending if done.wait(PULSE_SECONDS) else RUNNING)) == RUNNING:
                pass
        except RuntimeError:  # the link was closed, or silent for --timeout
            state = FAILED
        if state == FAILED and not done.wait(STUCK_SECONDS):
            log.error(_lost_contact("this rank was still waiting for it"))
            os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        ending = ENDED_WITH_THE_OTHERS if isinstance(error, UserError | Interrupted) else FAILED
        raise
    finally:
        done.set()
        watcher.join(3 * PULSE_SECONDS)


def _lost_contact(cause: str) -> str:
    verdict = [f"the node of rank 0 ({os.environ.get('MASTER_ADDR')}) cannot be reached"]
    caller = threading.Thread(target=_roll_call, args=(verdict,), daemon=True)  # the store may hang too
    caller.start()
    caller.join(2 * ROLL_CALL_SECONDS)
    return f"Lost contact: {verdict[-1]} ({cause}). Run the same command again to continue."


def _roll_call(verdict: list[str]) -> None:
    store = dist.get_store()
    with contextlib.suppress(RuntimeError, AttributeError):
        store.set(f"alive/{dist.get_rank()}", "1")
        time.sleep(ROLL_CALL_SECONDS)
        silent = [rank for rank in range(dist.get_world_size()) if not store.check([f"alive/{rank}"])]
        names = ", ".join(map(dist.describe_rank, silent))
        verdict.append(f"{names} is dead, stuck or cut off" if silent else "all ranks are alive, but their link failed")
