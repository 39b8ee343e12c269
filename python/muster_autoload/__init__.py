"""What every `import torch` runs. It lies outside `muster`, whose import loads the library."""

import os


def load() -> None:
    if names := os.environ.get("MUSTER_TORCH_REPLACE", "").strip():
        # Not from muster.torch itself, which may be what is importing PyTorch.
        from muster.torch._replace import replace

        try:
            replace(names)
        except ValueError as error:
            raise ValueError(f"MUSTER_TORCH_REPLACE: {error}") from None
