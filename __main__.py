"""The command line: `diptych`, `python -m diptych`, `torchrun -m diptych` and `main.py`.

It reads the flags, calls what Python users call, and turns the way that ends into an exit code. The package's other
modules are imported inside the functions, where a Ctrl-C during an import ends without a traceback.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from diptych.configs.errors import Interrupted, UserError

if TYPE_CHECKING:
    from diptych.configs.settings import UserFlags

BAD_INPUT = 2
SIGNAL_CODES = 128  # plus the signal's number


def launch() -> int:
    try:
        return main(sys.argv[1:])
    except KeyboardInterrupt:
        return SIGNAL_CODES + signal.SIGINT
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would answer one during its exit with a traceback
        _flush_or_drop_output()


def main(argv: Sequence[str]) -> int:
    """The exit code: 0, 2 for what the user can put right, 128 + N after signal N, otherwise 1."""
    with _exiting_on_ctrl_c():
        from diptych import api
        from diptych.configs.arguments import parse
    try:
        command, asked = parse(argv)
    except UserError as error:
        return _refuse_flags(error)
    with _exiting_on_ctrl_c():
        api.import_command(command)
    return _run(command, asked)


def _run(command: str, asked: UserFlags) -> int:
    import logging

    from diptych import api, dist
    from diptych.utils.console import attached_console
    from diptych.utils.peers import say_once

    log = logging.getLogger("diptych")
    with attached_console():
        try:
            api.execute(command, asked)
            return 0
        except UserError as error:
            say_once(str(error), lambda message: log.error(message))
            return BAD_INPUT
        except dist.PeerError as error:
            log.error(str(error))
            os._exit(1)  # an orderly exit would wait for the lost peer
        except Interrupted as interruption:
            return SIGNAL_CODES + interruption.signal_number
        except KeyboardInterrupt:
            return SIGNAL_CODES + signal.SIGINT
        except Exception:
            log.exception("Diptych failed. Any checkpoint is whole, and the same command continues from it.")
            return 1


def _refuse_flags(error: UserError) -> int:
    """One process answers at once. Several ranks meet first, so that one of them says it before any exits."""

    def say(message: str) -> None:
        print(f"Error: {message}", file=sys.stderr)

    if os.environ.get("WORLD_SIZE", "1") == "1":
        say(str(error))
    else:
        from diptych import dist
        from diptych.utils.peers import say_once

        with contextlib.suppress(UserError):  # the flags come first
            dist.initialize()
        say_once(str(error), say)
    return BAD_INPUT


@contextlib.contextmanager
def _exiting_on_ctrl_c() -> Iterator[None]:
    """A KeyboardInterrupt inside a library's import can be swallowed, or come out as another error."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGINT, lambda *_: os._exit(SIGNAL_CODES + signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _flush_or_drop_output() -> None:
    """If the reader has gone, as `head` does, Python's own flush at its exit would complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    sys.exit(launch())
