"""Compiles the backend for the installed PyTorch ahead of its first use, and prints its path."""

import argparse
import sys
import zipfile
from pathlib import Path

from ._build import build
from ._wheel import add_backend

parser = argparse.ArgumentParser(prog="python -m muster.torch", description=__doc__)
parser.add_argument("--add-to", metavar="WHEEL", type=Path, help="also put it into muster's wheel")
wheel = parser.parse_args().add_to
if wheel is None:
    print(build())
else:
    try:
        print(add_backend(wheel))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"muster: cannot add to {wheel}: {error}")
