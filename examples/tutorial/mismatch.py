"""A bug: rank 1 passes a shorter array than the others."""

from array import array

import muster

with muster.Group() as group:
    data = array("f", [1] * (512 if group.rank == 1 else 1024))
    try:
        group.all_reduce(data)
    except muster.Error as error:
        print(f"rank {group.rank}: {error}")
