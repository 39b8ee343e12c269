#!/usr/bin/env python3
"""Types the tutorial's commands into one shell, and looks for the output that the page shows."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text()
DEADLINE_S = 120
# What differs from run to run, and what stands for it.
VARYING = [
    (r"\(id \w+\)", "(id ID)"),
    (r"host \S+,", "host HOST,"),
    (r"pid \d+", "pid PID"),
    (r"^( +rank \d+) +\S+ +\d+ ", r"\1 HOST PID "),
    (r"[\d.]+ m?s\b", "TIME"),
    # A rank can hear of a death in the collective before, or between two of them.
    (r" #\d+(?=.* died$)", ""),
    (r" +", " "),
]


def steps() -> Iterator[tuple[str, str]]:
    for block in re.findall(r"^```console\n(.*?)^```", PAGE, re.M | re.S):
        yield from re.findall(r"^\$ (.+)\n((?:[^$].*\n)*)", block, re.M)


def lines_of(text: str) -> set[str]:
    for pattern, constant in VARYING:
        text = re.sub(pattern, constant, text, flags=re.M)
    return set(text.splitlines())


def type_in(shell: subprocess.Popen[str], command: str) -> str:
    assert shell.stdin and shell.stdout
    with tempfile.NamedTemporaryFile("r") as log:
        print(f"{{ {command}\n}} </dev/null >>{log.name} 2>&1; echo $?", file=shell.stdin)
        status = shell.stdout.readline().strip()
        output = log.read()
    if status != "0":
        sys.exit(f"$ {command}\n{output}exited with {status}")
    return output


def check_step(shell: subprocess.Popen[str], command: str, shown: str) -> None:
    give_up = time.monotonic() + DEADLINE_S
    while missing := lines_of(shown) - lines_of(output := type_in(shell, command)):
        # A reader takes a while to type this one, and by then the job has started and hangs.
        if command != "muster status" or time.monotonic() > give_up:
            sys.exit("\n".join([f"$ {command}\n{output}lacks these lines:", *missing]))
        time.sleep(0.2)


def main() -> None:
    commands = list(steps())
    if not commands:
        sys.exit("The tutorial has no commands.")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(["bash"], cwd=ROOT, **pipes) as shell:
        # Unbuffered, print writes a line and its end separately, and the ranks' lines get mixed.
        type_in(shell, "unset PYTHONPATH PYTHONUNBUFFERED")
        type_in(shell, "trap 'jobs -p | xargs -r kill; wait' EXIT")
        for command, shown in commands:
            check_step(shell, command, shown)
    print(f"The tutorial's {len(commands)} commands work.")


if __name__ == "__main__":
    main()
