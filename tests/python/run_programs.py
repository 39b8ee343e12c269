"""Runs the property test's programs, many at a time, and prints those that break its rule."""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "launch"))

import ranks  # noqa: E402

import interop  # noqa: E402  # isort: skip
import torch_ranks  # noqa: E402, F401  # isort: skip

import devices  # noqa: E402
from programs import search  # noqa: E402


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--on", default="cpu,nccl,ipc", help="these take turns with the seeds (%(default)s)")
    add("--seed", type=int, default=0, help="the first")
    add("--programs", type=int, default=10000, help="how many (%(default)s)")
    add("--repeat", type=int, default=1, help="runs of each, as their timing varies")
    # Ranks spend much of their time waiting, for each other and for deadlines.
    jobs = 1 if ranks.ON_GPU else len(os.sched_getaffinity(0)) * 2
    add("--jobs", type=int, default=jobs, help="programs that run at once (%(default)s)")
    add("--seconds", type=float, default=float("inf"), help="stop after about this long")
    add("--failures", type=int, default=10, help="stop after this many (%(default)s)")
    add("--minimize", type=int, metavar="TRIES", help="take steps out of programs that fail")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if not ranks.ON_GPU:
        interop.keep_to_loopback()
    transports = [{"cpu": None, "nccl": "nccl", "ipc": "ipc"}[n] for n in arguments.on.split(",")]
    for transport in transports:
        devices.prepare(transport)
    seeds = range(arguments.seed, arguments.seed + arguments.programs)
    seeds = sorted([*seeds] * arguments.repeat)
    total, start = search.Outcome(), time.monotonic()
    for outcome in search.run_seeds(transports, seeds, arguments.jobs):
        total.add(outcome)
        for failure in outcome.failures:
            print(failure, end="\n\n", flush=True)
        is_late = time.monotonic() - start > arguments.seconds
        if is_late or len(total.failures) >= arguments.failures:
            break
    for failure in total.failures[: arguments.failures] if arguments.minimize else ():
        print("Minimized:", search.minimize(failure, arguments.minimize), end="\n\n", flush=True)
    print(f"{len(total.failures)} failed; {total}; {time.monotonic() - start:.0f} s")
    sys.exit(bool(total.failures))


if __name__ == "__main__":
    main()
