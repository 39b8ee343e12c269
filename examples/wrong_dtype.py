"""muster run -n 3 --torch python wrong_dtype.py

A bug that Gloo does not notice. Leave out --torch to see what it makes of it.
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dtype = torch.float16 if dist.get_rank() == 2 else torch.bfloat16  # the bug
total = torch.ones(3, dtype=dtype)
dist.all_reduce(total)
print(total.tolist())
