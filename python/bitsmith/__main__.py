"""The bitsmith command."""

import os
import signal
import sys

from . import _core


def main() -> int:
    # The commands expect the signal handling of a program of their own, not Python's.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    return _core.run_command_line([os.fsencode(argument) for argument in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
