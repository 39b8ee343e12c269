"""The failure that the README shows is what muster prints."""

import re
import subprocess
import sys
import unittest

import ranks

from interop import needs_torch  # isort: skip


@ranks.on_cpu_only
@needs_torch
class Readme(unittest.TestCase):
    def test_a_wrong_dtype_is_named(self):
        (quoted,) = re.findall(r"DistBackendError: .+", (ranks.ROOT / "README.md").read_text())
        command = [sys.executable, "-m", "muster", "run", "-n", "3", "--torch", sys.executable]
        command.append(ranks.ROOT / "examples/wrong_dtype.py")
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn(quoted, result.stderr)
