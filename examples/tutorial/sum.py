"""Each rank contributes its own numbers, and every rank gets the sums."""

from array import array

import muster

with muster.Group() as group:
    data = array("f", [1, group.rank])
    group.all_reduce(data)
    print(f"rank {group.rank} of {group.size}: {data.tolist()}")
