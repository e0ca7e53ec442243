"""The installed launcher: `diptych`, `python -m diptych` and `torchrun -m diptych`."""

import sys
from pathlib import Path


def launch() -> None:
    """The modules import each other by their flat names, so their folder goes first on the path."""
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    launch()
