"""The `muster` command."""

import os
import signal
import sys

from ._library import PACKAGE


def main() -> None:
    # Python ignores these, and the ranks of `muster run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(PACKAGE / "bin" / "muster")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
