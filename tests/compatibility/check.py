#!/usr/bin/env python3
"""What earlier releases built and wrote still works, with the muster that PATH and pkg-config find.

record.sh says how the releases' folders were made. Their Python examples need PyTorch, and so run
in tests/python/compatibility_test.py.
"""

import json
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import muster

RELEASE = Path(__file__).resolve().parent / "0.1.0"
# Each example, muster run's options and its own, and what it must print.
RUNS = [
    ("hello", [], [], "rank 3 of 4: the ranks add up to 6\n"),
    ("pipeline", [], ["cpu"], ": equal\n"),
    ("data_parallel", [], [], ": equal"),
    ("elastic", ["--restarts", "1"], ["--grow"], "grew to 4 ranks\n"),
]


class Release(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        shutil.copytree(RELEASE, self.folder, dirs_exist_ok=True)

    def output(self, *command):
        result = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=300
        )
        self.assertEqual(result.returncode, 0, f"{command}\n{result.stdout}{result.stderr}")
        return result.stdout

    def installed(self, variable):
        return self.output("pkg-config", f"--variable={variable}", "muster").strip()

    def build_examples(self, include, *flags):
        self.output("tar", "-xf", "sources.tar.gz")
        sources = sorted(self.folder.glob("examples/*.c"))
        self.output("cc", "-c", "-D_GNU_SOURCE", f"-I{include}", *flags, *sources)

    def test_its_examples_compile_with_todays_header(self):
        self.build_examples(self.installed("includedir"), "-Wall", "-Wextra", "-Werror")

    def test_its_examples_and_header_run_on_todays_library(self):
        self.build_examples("include", "-O1")
        libdir = self.installed("libdir")
        libraries = [f"{libdir}/libmuster.so.0", f"-Wl,-rpath,{libdir}", "-lm"]
        for name, options, arguments, expected in RUNS:
            with self.subTest(name):
                self.output("cc", "-o", name, f"{name}.o", "network.o", "gpu_memory.o", *libraries)
                printed = self.output("muster", "run", "-n", "4", *options, f"./{name}", *arguments)
                self.assertIn(expected, printed)

    def test_its_dumps_tell_the_same_story(self):
        self.assertEqual(
            self.output("muster", "trace", "dumps"), (RELEASE / "trace.txt").read_text()
        )

        def operations(*paths):
            events = [e for path in paths for e in json.loads(path.read_text())["traceEvents"]]
            return sorted((e["name"], e["args"]["state"]) for e in events if e["ph"] == "X")

        recorded = operations(*RELEASE.glob("dumps/*.json"))
        self.assertIn(("all_reduce #4", "failed"), recorded)
        self.assertEqual(operations(self.folder / "muster-trace.json"), recorded)

    def check_a_group_meets_in(self, address):
        program = f"""import muster, os
rank = int(os.environ["RANK"])
with muster.Group("{address}", rank=rank, world_size=3, name="dp", timeout=120) as group:
    os.write(1, b"%d" % group.all_reduce_object(1))"""
        self.assertEqual(self.output("muster", "run", "-n", "3", "python3", "-c", program), "333")

    def test_the_store_of_a_finished_job_keeps_its_keys(self):
        address = f"file://{self.folder}/finished.store"
        self.check_a_group_meets_in(address)
        with muster.Store(address) as store:
            self.assertEqual(store.get("text"), b"second")
            self.assertEqual(store.get("bytes"), b"\0\xff\n")
            self.assertEqual(store.add("counter"), 42)
            self.assertIsNone(store.get("removed", timeout=0))

    def test_the_store_of_a_killed_job_is_emptied_and_used(self):
        address = f"file://{self.folder}/killed.store"
        self.assertIn(b"second", (self.folder / "killed.store").read_bytes())
        with muster.Store(address) as store:
            self.assertIsNone(store.get("text", timeout=0))
            self.check_a_group_meets_in(address)


if __name__ == "__main__":
    unittest.main()
