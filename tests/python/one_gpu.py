"""Loads PyTorch's distributed suite so that its ranks share one GPU.

The suite takes a rank's number for that of its GPU. Here such uses become 0, and it is told
that there is a GPU for each rank.
"""

import importlib.util
import re
import sys

_PACKAGE = "torch.testing._internal"
_RANK_AS_DEVICE = re.compile(
    r"(\.cuda\(\s*|\.to\(|device\(|Stream\(|device(?:_id)? ?= ?|device_ids=\[|gpus = \[|cuda:\{)"
    r"(?:self\.rank|rank|my_rank|next_rank)\b"
)


def _load(name, size):
    spec = importlib.util.find_spec(name)
    source = spec.loader.get_source(name).replace("torch.cuda.device_count()", str(size))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(_RANK_AS_DEVICE.sub(r"\g<1>0", source), spec.origin, "exec"), vars(module))
    package, _, last = name.rpartition(".")
    setattr(sys.modules[package], last, module)
    return module


def load_suite(size):
    common = _load(f"{_PACKAGE}.common_distributed", size)
    common.init_multigpu_helper = lambda ranks, backend: {rank: [0] for rank in range(ranks)}
    _load(f"{_PACKAGE}.distributed.distributed_test", size)
