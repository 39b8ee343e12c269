"""What the backend tells the user, in the library's style."""

import functools
import os
import sys


@functools.cache
def say_once(text: str) -> None:
    if os.environ.get("MUSTER_LOG", "").strip().lower() != "off":
        print(f"muster: {text}", file=sys.stderr, flush=True)
