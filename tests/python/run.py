"""Tests the `muster` package that Python finds. Arguments name modules, classes or tests."""

import sys
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "launch"))

import ranks  # noqa: E402

import interop  # noqa: E402  # isort: skip

if __name__ == "__main__":
    if not ranks.ON_GPU:
        interop.keep_to_loopback()
    loader = unittest.defaultTestLoader
    names = sys.argv[1:]
    tests = loader.loadTestsFromNames(names) if names else loader.discover(HERE, "*_test.py")
    result = unittest.TextTestRunner(verbosity=2).run(tests)
    for test, reason in result.skipped:
        print(f"skipping: {test.id()}: {reason}")
    sys.exit(not result.wasSuccessful())
