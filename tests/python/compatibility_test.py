"""The Python examples of release 0.1.0 run unchanged. tests/compatibility has the rest."""

import subprocess
import sys
import tempfile
import unittest

import ranks

from interop import needs_torch  # isort: skip

SOURCES = ranks.ROOT / "tests/compatibility/0.1.0/sources.tar.gz"


@ranks.on_cpu_only
@needs_torch
class OldExamples(unittest.TestCase):
    def output_of(self, example, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-C", folder, "-xf", SOURCES], check=True)
            command = [sys.executable, "-m", "muster", "run", "-n", "2", sys.executable]
            command += [f"{folder}/examples/{example}", *arguments]
            return subprocess.check_output(command, text=True, timeout=600)

    def test_numpy(self):
        self.assertRegex(self.output_of("estimate_pi.py"), r"^pi is about 3\.14")

    def test_ddp(self):
        self.assertRegex(self.output_of("ddp.py"), r"^2 ranks, loss 0\.00")

    def test_weight_sync(self):
        output = self.output_of("weight_sync.py", "--device", "cpu", "--width", "64")
        self.assertEqual(output.count("the answers agree"), 3)
