"""Which peers this machine has, and how each is started at its best settings."""

import ctypes
import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from .jobs import Job

BENCH = Path(__file__).resolve().parent.parent
MPIS = ["intelmpi", "openmpi", "openmpi5", "mpich"]
PEERS = [*MPIS, "bare", "gloo", "ucx", "nccl", "torch"]

COMMON_SETTINGS = {
    # MPI and Gloo allocate scratch memory in each large call. Left to its defaults, malloc hands
    # that back to the kernel each time, and their figures would be of page faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_vader_eager_limit": "8192",  # by default 4 KiB and its header just miss it
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_prte_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}
# No one setting of Open MPI is its fastest at all sizes, so each of these counts as a peer.
OPEN_MPI_VARIANTS = {
    "two-copy": {"OMPI_MCA_btl_vader_single_copy_mechanism": "none", "OMPI_MCA_smsc": "^cma"},
    "ucx": {
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
    },
}
VARIANTS = {"muster": ["heap"], "intelmpi": ["heap"], "bare": ["streaming", "swapping"]}
FIND_PACKAGE = (
    "import importlib.util, sys; "
    "print(*importlib.util.find_spec(sys.argv[1]).submodule_search_locations, sep='\\n')"
)


@dataclass(frozen=True)
class Placement:
    ranks: int
    cpus: list[list[int]] | None = None  # for each rank; None leaves the ranks unbound
    tcp: bool = False
    share_gpu: bool = False
    keep_going: bool = False

    @property
    def crowded(self) -> bool:
        allowed = os.sched_getaffinity(0) if self.cpus is None else set().union(*self.cpus)
        return self.ranks > len(allowed)


def _core_of(cpu: int) -> tuple[int, int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        package = int((topology / "physical_package_id").read_text())
        return package, int((topology / "core_id").read_text())
    except (OSError, ValueError):
        return 0, cpu


def share_cpus(ranks: int) -> list[list[int]]:
    """Equal shares of the allowed processors; of whole cores, while there are enough."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0), key=_core_of):
        cores.setdefault(_core_of(cpu), []).append(cpu)
    units = list(cores.values())
    if ranks > len(units):
        units = [[cpu] for core in units for cpu in core]
    firsts = [rank * len(units) // ranks for rank in range(ranks + 1)]
    shares = [units[first : max(end, first + 1)] for first, end in pairwise(firsts)]
    return [[cpu for unit in share for cpu in unit] for share in shares]


def _output_of(*command: str) -> str:
    """Empty if the command is missing or fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""


class Machine:
    def __init__(self, build: Path, python: str, wanted: list[str]) -> None:
        self.programs = build.resolve() / "bin"
        self.python = python
        self.wanted = wanted

    def _find_package(self, name: str) -> Path | None:
        """Without importing it, which for PyTorch takes seconds."""
        found = _output_of(self.python, "-c", FIND_PACKAGE, name).splitlines()
        return Path(found[0]) if found else None

    @cached_property
    def gpus(self) -> int:
        count = ctypes.c_int(0)
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return 0
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
        return count.value

    @cached_property
    def nccl_settings(self) -> dict[str, str]:
        """Unless one is named, all use the NCCL that PyTorch brings."""
        package = None if "MUSTER_NCCL_LIBRARY" in os.environ else self._find_package("nvidia.nccl")
        library = package / "lib" / "libnccl.so.2" if package else None
        return {"MUSTER_NCCL_LIBRARY": str(library)} if library and library.exists() else {}

    def _lack(self, peer: str) -> str | None:
        if peer in ("gloo", "torch"):
            found = self._find_package("torch")
            return None if found else f"{self.python} has no PyTorch (--python names another)"
        if not (self.programs / f"bench_{peer}").exists():
            cure = " (CMake's BENCH_MPI_PREFIXES says where an MPI is)" * (peer in MPIS)
            return f"bench_{peer} was not built, for want of the library's headers{cure}"
        return None

    def with_peers(self, *candidates: str) -> list[str]:
        """muster, then those of the candidates that are wanted and present."""
        present = ["muster"]
        for peer in (peer for peer in candidates if peer in self.wanted):
            if lack := self._lack(peer):
                print(f"skipping {peer}: {lack}")
            else:
                present.append(peer)
        return present

    def _mpirun(self, library: str) -> Path:
        return Path((self.programs / f"bench_{library}.launcher").read_text())

    def variants(self, library: str) -> list[str]:
        """The library's name, and that name with a word for each other way to run it."""
        words = VARIANTS.get(library, [])
        if library.startswith("openmpi"):
            parts = _output_of(str(self._mpirun(library).with_name("ompi_info")), "--parsable")
            words = [word for word in OPEN_MPI_VARIANTS if word != "ucx" or "mca:pml:ucx:" in parts]
        return [library, *(f"{library} {word}" for word in words)]

    def _intel_launcher(self, placement: Placement, uses_heap: bool) -> Job:
        """Its launcher is told the ranks' cores, since its collectives go by where ranks are."""
        mpirun = self._mpirun("intelmpi")
        settings = {
            "I_MPI_ROOT": str(mpirun.parent.parent),  # where its tuning files are
            "I_MPI_FABRICS": "shm",
            "I_MPI_HYDRA_IFACE": "lo",
            "I_MPI_SHM_HEAP": str(int(uses_heap)),
        }
        if placement.cpus and not placement.crowded:
            masks = (f"{sum(1 << cpu for cpu in share):x}" for share in placement.cpus)
            settings["I_MPI_PIN_DOMAIN"] = f"[{','.join(masks)}]"
        options = ["-launcher", "fork", "-localhost", "127.0.0.1", "-n", str(placement.ranks)]
        return Job([str(mpirun.with_name("mpiexec.hydra")), *options], settings)

    def _launcher(self, library: str, variant: str, placement: Placement) -> Job:
        ranks = ["-n", str(placement.ranks)]
        if library == "intelmpi":
            return self._intel_launcher(placement, variant == "heap")
        if library not in MPIS:
            sharing = ["--share-gpu"] * placement.share_gpu
            going = ["--keep-going"] * placement.keep_going
            return Job([str(self.programs / "muster"), "run", *ranks, *sharing, *going, "--"])
        mpirun = str(self._mpirun(library))
        if library == "mpich":
            return Job([mpirun, *ranks, "-bind-to", "none", "-hosts", "127.0.0.1"])
        settings = {
            "OMPI_MCA_btl": "self,tcp" if placement.tcp else "self,vader",
            "OMPI_MCA_mpi_yield_when_idle": str(int(placement.crowded)),
        }
        settings |= OPEN_MPI_VARIANTS.get(variant, {})
        options = ["--oversubscribe", "--bind-to", "none"]
        return Job([mpirun, *ranks, *options], OPEN_MPI_SETTINGS | settings)

    def job(
        self,
        name: str,
        placement: Placement,
        arguments: list[str],
        script: str = "torch_peer.py",
        **extra: str,
    ) -> Job:
        """`name` is a library's, or a variant's. PyTorch's libraries run `script`."""
        library, _, variant = name.partition(" ")
        launcher = self._launcher(library, variant, placement)
        command = launcher.command
        # Gloo has several threads for each rank, and is slower when they are confined.
        if placement.cpus and library != "gloo":
            shares = " ".join(",".join(map(str, share)) for share in placement.cpus)
            command += ["sh", str(BENCH / "bind.sh"), shares]
        if library in ("gloo", "torch"):
            command += [self.python, str(BENCH / script)]
        else:
            command += [str(self.programs / f"bench_{library}")]
        if variant == "heap" or library == "bare":
            arguments = [*arguments, "--heap"]
        if library == "bare" and variant:
            arguments = [*arguments, "--style", variant]
        settings = COMMON_SETTINGS | launcher.environment | extra
        if placement.share_gpu:
            settings.setdefault("MUSTER_GPU_TRANSPORT", "nccl")
        if placement.tcp:
            settings["UCX_TLS"] = "tcp"
        if placement.tcp and library == "muster":
            settings["MUSTER_HOST_TRANSPORT"] = "ucx"
        if any(argument.startswith("cuda") for argument in arguments):
            settings |= self.nccl_settings
        return Job(command + arguments, settings)
