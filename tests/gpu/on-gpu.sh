#!/bin/sh
# Runs the GPU tests on this machine's GPU.
# usage: on-gpu.sh BUILD_FOLDER [CTEST_ARGUMENTS]
# OLD_NCCL names libnccl.so.2 of NCCL 2.22.3; without it, pip is asked for one.
set -eu
build=$(cd "$1" && pwd)
shift

# Many GPU machines have NCCL only as a Python package, where the loader does not look.
if [ -z "${MUSTER_NCCL_LIBRARY:-}" ] && ! /sbin/ldconfig -p | grep -q libnccl.so.2; then
    MUSTER_NCCL_LIBRARY=$(python3 -c \
        'import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib/libnccl.so.2")' 2>/dev/null) || :
    export MUSTER_NCCL_LIBRARY
fi

if [ -z "${OLD_NCCL:-}" ]; then
    OLD_NCCL=$build/nccl-2.22.3/nvidia/nccl/lib/libnccl.so.2
    [ -f "$OLD_NCCL" ] || python3 -m pip install --quiet --no-deps --retries 0 --timeout 10 \
        --target "$build/nccl-2.22.3" nvidia-nccl-cu12==2.22.3 || OLD_NCCL=
fi
if [ -n "$OLD_NCCL" ]; then
    OLD_NCCL=$(realpath -e "$OLD_NCCL")
else
    echo "skipping the tests on NCCL 2.22.3: pip could not fetch it, and OLD_NCCL is not set" >&2
fi

cmake -DMUSTER_OLD_NCCL="$OLD_NCCL" "$build" >/dev/null
cmake --build "$build" --parallel --target gpu_tests
cd "$build"
exec ctest -C gpu -L gpu --parallel 4 --output-on-failure "$@"
