"""A bug: rank 2 gets stuck in its own code, and the others wait for it."""

import time
from array import array

import muster

with muster.Group() as group:
    for step in range(10):
        if group.rank == 2 and step == 4:
            time.sleep(3600)  # such as a data loader that never returns
        group.all_reduce(array("f", [1]))
