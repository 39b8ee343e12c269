"""The JSON of `muster bench`, and bench/compare.py with whichever peers were built."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BENCH = Path(__file__).resolve().parents[2] / "bench"
BUILD = Path(os.environ["BUILD_FOLDER"])
STAND_INS = {
    "LD_LIBRARY_PATH": BUILD / "stand-ins",
    "MUSTER_NCCL_LIBRARY": BUILD / "stand-ins" / "libnccl.so.2",
}
sys.path.insert(0, str(BENCH))

from suites import host, jobs, machine, samples  # noqa: E402


def bench_json(*arguments):
    command = [BUILD / "bin" / "muster", "bench", "--json", "--time-ms", "2", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def compare(*arguments, **environment):
    """What it printed, and its runs."""
    with tempfile.NamedTemporaryFile() as raw:
        command = [sys.executable, "-B", BENCH / "compare.py", "--build", BUILD, "--json", raw.name]
        command += ["--repeats", "1", "--time-ms", "2", *arguments]
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout, json.load(raw)["runs"]


class BenchJson(unittest.TestCase):
    def test_rows_agree_with_their_definitions(self):
        report = bench_json("-n", "3", "all_reduce,all_gather", "-s", "100")
        self.assertEqual((report["ranks"], report["error"]), (3, None))
        for row, size, factor in zip(report["results"], (100, 96), (4 / 3, 2 / 3), strict=True):
            self.assertEqual((row["size"], row["bytes"]), (100, size))
            self.assertAlmostEqual(row["algbw_gbs"] * row["time_us"] * 1e3 / size, 1, places=2)
            self.assertAlmostEqual(row["busbw_gbs"] / row["algbw_gbs"], factor, places=4)
            self.assertTrue(row["fastest_us"] <= row["time_us"] <= row["slowest_us"])

    def test_a_failed_run_is_still_json(self):
        report = bench_json("ping_pong", "-s", "8")
        self.assertIn("needs rank 1", report["results"][0]["skipped"])
        self.assertIn("needs rank 1", report["error"])


class Arithmetic(unittest.TestCase):
    def comparison(self, times):
        found = samples.Samples()
        for library, size, time in times:
            found.add(library, [{"operation": "x", "size": size, "dtype": "f32", "time_us": time}])
        return host.Comparison(found, "x", [8, 64])

    def test_each_size_is_held_against_its_own_best_peer(self):
        ours = [("muster", 8, 1), ("muster", 8, 2), ("muster", 8, 90), ("muster", 64, 10)]
        theirs = [("a", 8, 16), ("b", 8, 30), ("a", 64, 70), ("b", 64, 5)]
        speedups = self.comparison(ours + theirs).speedups(["a", "b", "absent"])
        self.assertEqual(speedups, [8, 0.5])
        self.assertAlmostEqual(host.geometric_mean(speedups), 2)

    def test_a_missing_size_gives_no_verdict(self):
        speedups = self.comparison([("muster", 8, 1), ("a", 8, 9), ("a", 64, 1)]).speedups(["a"])
        self.assertIsNone(host.geometric_mean(speedups))


class Jobs(unittest.TestCase):
    def test_a_hung_job_keeps_its_rows_and_leaves_no_process(self):
        script = """setsid sleep 600 & echo noise; echo '{"event": "up", "value": '$!'},'; wait"""
        outcome = jobs.run(jobs.Job(["sh", "-c", script], patience=0), 600)
        self.assertIsNone(outcome.status)
        (pid,) = outcome.values("up")
        self.assertFalse(Path(f"/proc/{pid}/exe").exists())

    def test_a_missing_launcher_is_an_outcome(self):
        self.assertIn("/absent", jobs.run(jobs.Job(["/absent"]), 5).problem())


class Suites(unittest.TestCase):
    def test_host_against_each_mpi(self):
        for peer in machine.MPIS:
            with self.subTest(peer):
                if not (BUILD / "bin" / f"bench_{peer}").exists():
                    self.skipTest(f"{peer} is not installed")
                text, _ = compare("host", "--sizes", "4K", "--peers", peer, "--timings", "call")
                self.assertEqual(text.count("best peer / muster, geometric mean"), 6)
                self.assertNotIn("not measured", text)

    def test_each_timing_against_the_bare_loop(self):
        narrow = ["--sizes", "12,300K", "--peers", "bare", "--ranks", "3"]
        text, runs = compare("host", *narrow, "--timings", "call,use,loop")
        self.assertEqual({run["status"] for run in runs}, {0})
        self.assertEqual(len(re.findall(r"muster heap / best bare, geometric mean: \d", text)), 3)
        self.assertFalse([row for run in runs for row in run["records"] if "skipped" in row])
        headers = {run["label"]: run["records"][0] for run in runs}
        flags = ("heap", "rewrite", "in_place", "alone", "read")
        for label, expected in {
            "muster": ["rewrite", "in_place", "alone"],
            "muster heap (use)": ["heap", "rewrite", "in_place", "read"],
            "bare (loop)": ["heap"],
        }.items():
            self.assertEqual([flag for flag in flags if headers[label][flag]], expected)

    def test_the_bare_loops_of_two_ranks(self):
        narrow = ["--sizes", "12,300K", "--peers", "bare", "--operations", "all_reduce"]
        text, runs = compare("host", *narrow, "--timings", "call")
        self.assertEqual({run["status"] for run in runs}, {0})
        self.assertRegex(text, r"bare swapping +\d")

    @unittest.skipUnless(importlib.util.find_spec("torch"), "this Python has no PyTorch")
    def test_host_against_gloo(self):
        narrow = ["--sizes", "4K", "--peers", "gloo", "--timings", "call"]
        text, _ = compare("host", *narrow, "--seconds", "600")
        self.assertNotIn("not measured", text)

    def test_an_absent_peer_is_named(self):
        narrow = ["--sizes", "8", "--operations", "broadcast"]
        text, _ = compare("host", *narrow, "--peers", "gloo", "--python", "/absent")
        self.assertIn("skipping gloo", text)
        self.assertIn("not measured", text)

    @unittest.skipUnless((BUILD / "bin" / "bench_ucx").exists(), "UCX's headers are not installed")
    def test_tcp_against_raw_ucx(self):
        text, runs = compare("tcp", "--sizes", "8,1M", "--peers", "ucx")
        self.assertEqual({run["status"] for run in runs}, {0})
        self.assertRegex(text, r"1 MiB, ucx / muster: \d")

    def test_gpu_on_the_stand_ins(self):
        text, runs = compare("gpu", "--sizes", "8,128K", "--peers", "nccl", **STAND_INS)
        self.assertEqual({run["status"] for run in runs}, {0})
        self.assertIn("what the group call adds", text)
        self.assertIn("second group", text)

    def test_many_peers_on_the_stand_ins(self):
        text, runs = compare("gpu-peers", "--ranks", "3", "--peers", "nccl", **STAND_INS)
        self.assertEqual([run["status"] for run in runs], [0] * 6)
        self.assertRegex(text, r"group lanes +[1-9]\d* ")

    def test_shared_gpu_on_the_stand_ins(self):
        narrow = ["--sizes", "8,128K,2M", "--peers", "nccl"]
        text, (run,) = compare("shared-gpu", *narrow, MUSTER_LOG="info", **STAND_INS)
        self.assertIn("uses CUDA IPC", run["errors"])
        self.assertEqual(text.count("(target:"), 5)
        self.assertNotIn("not measured", text)

    def test_kill_start_and_idle(self):
        narrow = ["--peers", "", "--ranks", "4"]
        text = compare("faults", "startup", "--faults", "kill", *narrow)[0]
        text += compare("one-core", "--idle-ms", "50", *narrow)[0]
        self.assertIn("3 of 3 survivors got an error", text)
        self.assertEqual(text.count("(target:"), 5)
        self.assertNotIn("not measured", text)


if __name__ == "__main__":
    unittest.main()
