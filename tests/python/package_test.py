"""The command, the examples, and compiling the backend."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import unittest
import zipfile
from pathlib import Path
from unittest import mock

import muster
import ranks

EXAMPLES = ranks.ROOT / "examples"
needs_torch = unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")
RESTARTING = """
import os, torch, torch.distributed as dist, muster.torch
dist.init_process_group("muster")
dist.all_reduce(count := torch.ones(1))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    dist.new_group() if dist.get_rank() == 0 else None
    os._exit(1)
dist.all_reduce(count, group=dist.new_group())
os.write(1, f"counted {count.item()}\\n".encode())
"""
CARELESS = """
import os, sys, torch, torch.distributed as dist, muster.torch
device = torch.device(sys.argv[1])
dist.init_process_group("muster", device_id=None if device.type == "cpu" else device)
count = torch.ones(1, device=device)
dist.all_reduce(count, group=dist.new_group([dist.get_rank()], use_local_synchronization=True))
if dist.get_rank() == 0:
    dist.isend(torch.full((1 << 20,), 7, device=device), 1)
else:
    dist.recv(data := torch.full((1 << 20,), 0, device=device), 0)
    muster.torch.flush()
    print(count.item(), data.min().item())
"""


class Program(unittest.TestCase):
    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout


@needs_torch
class Exit(Program):
    def test_it_finishes_a_send_that_nobody_waits_for(self):
        launcher = ["-m", "muster", "run", "-n", 2, "--share-gpu", sys.executable]
        output = self.python(*launcher, "-c", CARELESS, "cuda:0" if ranks.ON_GPU else "cpu")
        self.assertIn("1.0 7\n", output)


@ranks.on_cpu_only
class Programs(Program):
    def on_two_ranks(self, example, *arguments):
        command = [sys.executable, EXAMPLES / example, *arguments]
        return self.python("-m", "muster", "run", "-n", 2, *command)

    def test_the_package_alone_imports_neither_torch_nor_numpy(self):
        code = "import muster, sys; print({'torch', 'numpy'} & sys.modules.keys())"
        self.assertEqual(self.python("-c", code), "set()\n")
        self.assertIn(muster.__version__, self.python("-m", "muster", "--version"))

    @unittest.skipUnless(importlib.util.find_spec("numpy"), "NumPy is not installed")
    def test_the_numpy_example(self):
        self.assertRegex(self.on_two_ranks("estimate_pi.py"), r"^pi is about 3\.14")

    @needs_torch
    def test_the_ddp_example(self):
        self.assertRegex(self.on_two_ranks("ddp.py"), r"^2 ranks, loss 0\.00")

    @needs_torch
    @unittest.skipUnless(importlib.util.find_spec("transformers"), "transformers is not installed")
    def test_the_weight_sync_example(self):
        output = self.on_two_ranks("weight_sync.py", "--device", "cpu", "--width", 64)
        self.assertEqual(output.count("the answers agree"), 3)

    @needs_torch
    def test_a_restart_under_torchrun_ignores_the_first_attempts_keys(self):
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        output = self.python(*torchrun, "--no-python", sys.executable, "-c", RESTARTING)
        self.assertEqual(output, "counted 4.0\n" * 2)


@ranks.on_cpu_only
@needs_torch
class Compiling(unittest.TestCase):
    def setUp(self):
        from muster.torch import _build

        self.build = _build.build
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def with_compiler(self, script, cache="cache"):
        (self.folder / "c++").write_text(script)
        settings = {"CXX": f"sh {self.folder}/c++", "MUSTER_CACHE_DIR": f"{self.folder}/{cache}"}
        return mock.patch.dict(os.environ, settings)

    def test_of_ranks_that_start_at_once_one_compiles(self):
        script = f"""echo >>{self.folder}/runs; while [ "$1" != -o ]; do shift; done
                     echo half >"$2"; sleep 0.5; echo whole >"$2" """
        with self.with_compiler(script), ranks.FORK.Pool(4) as pool:
            paths = [result.get() for result in [pool.apply_async(self.build) for _ in range(4)]]
        self.assertEqual([path.read_text() for path in paths], ["whole\n"] * 4)
        self.assertEqual((self.folder / "runs").read_text(), "\n")

    def make_wheel(self, spoilt=b""):
        from muster.torch import _build

        path = self.folder / "muster.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for source in _build.inputs():
                name = source.relative_to(Path(muster.__file__).parent.parent)
                wheel.writestr(str(name), source.read_bytes() + spoilt)
            wheel.writestr("muster_comm-0.dist-info/RECORD", "muster_comm-0.dist-info/RECORD,,\n")
        return path

    def test_a_backend_that_was_added_to_the_wheel_needs_no_compiler(self):
        from muster.torch import _build, _wheel

        with self.with_compiler('while [ "$1" != -o ]; do shift; done; echo whole >"$2"'):
            with self.assertRaisesRegex(ValueError, "install that wheel first"):
                _wheel.add_backend(self.make_wheel(spoilt=b" "))
            path = self.make_wheel()
            (name,) = {_wheel.add_backend(path) for _ in range(2)}
        with zipfile.ZipFile(path) as wheel:
            record = wheel.read("muster_comm-0.dist-info/RECORD").decode()
            prebuilt = Path(wheel.extract(name, self.folder))
        self.assertEqual(record.count(f"{name},sha256="), 1)
        with self.with_compiler("exit 1", cache="empty"):
            with mock.patch.object(_build, "PREBUILT", prebuilt.parent):
                self.assertEqual(self.build().read_text(), "whole\n")
                with mock.patch("os.confstr", return_value="glibc 2.5"):
                    self.assertRaisesRegex(RuntimeError, "cannot compile", self.build)

    def test_failures_name_their_cause_and_leave_no_module(self):
        with self.with_compiler("echo Python.h is missing >&2; exit 1"):
            self.assertRaisesRegex(RuntimeError, "Python.h is missing", self.build)
            os.environ["CXX"] = "/absent"
            self.assertRaisesRegex(RuntimeError, "install g\\+\\+", self.build)
        self.assertEqual(list(self.folder.rglob("*.so")), [])
        with self.with_compiler("", cache="c++/cache"):
            self.assertRaisesRegex(RuntimeError, "set MUSTER_CACHE_DIR", self.build)
