"""muster run -n 4 python estimate_pi.py"""

import muster
import numpy as np

THROWS = 1_000_000

with muster.Group() as group:
    points = np.random.default_rng(group.rank).random((THROWS, 2))
    share = np.array([np.mean((points**2).sum(axis=1) < 1)])
    group.all_reduce(share, op="avg")
    if group.rank == 0:
        print(f"pi is about {4 * share[0]:.4f}")
