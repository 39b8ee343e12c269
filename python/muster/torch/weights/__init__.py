"""Moves a model's weights from a trainer to inference processes, version after version.

The two sides need share no process group, and may shard the model in different ways.
"""

from ._ends import BUCKET_BYTES, Receiver, Sender
from ._planning import Mismatch
from ._state_dict import Shard

__all__ = ["BUCKET_BYTES", "Mismatch", "Receiver", "Sender", "Shard"]
