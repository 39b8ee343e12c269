"""Rank 1 is killed. The survivors shrink the group, and take in the process that replaces it."""

import os
import signal
from array import array

import muster


def recover(broken: muster.Group) -> muster.Group:
    with broken, broken.shrink() as survivors:
        if survivors.rank == 0:
            print(f"{survivors.size} survivors wait for a replacement")
        return survivors.grow(3)


is_replacement = os.environ["MUSTER_RESTART_COUNT"] != "0"
group = muster.Group.join() if is_replacement else muster.Group()
will_die = group.rank == 1 and not is_replacement
step = group.broadcast_object(0, root=0)  # a replacement learns the step here

while step < 4:
    if will_die and step == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        group.all_reduce(count := array("i", [1]))
    except muster.Error as error:
        if group.rank == 0:
            print(error)
        group = recover(group)
        step = group.broadcast_object(step, root=0)
        continue
    if group.rank == 0:
        print(f"step {step}: {count[0]} ranks")
    step += 1
group.close()
