"""The installed launcher: `diptych`, `python -m diptych` and `torchrun -m diptych`."""

import sys


def launch() -> None:
    from diptych.main import main

    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    launch()
