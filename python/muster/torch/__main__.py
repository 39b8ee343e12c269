"""`python -m muster.torch` compiles the backend ahead of its first use, and prints its path."""

from ._build import build

print(build())
