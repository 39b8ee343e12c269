#!/bin/sh
# Builds the kernels' tests for aarch64 and runs them under QEMU: cross.sh BUILD_DIR
set -eu
build=${1:?usage: cross.sh BUILD_DIR}
for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    if ! command -v "$tool" >/dev/null; then
        echo "skipping: $tool is not installed"
        exit 0
    fi
done
cmake -S "$(dirname "$0")/../.." -B "$build" -DMUSTER_WERROR=ON -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
cmake --build "$build" --parallel "$(nproc)" --target reduce_kernels_test
qemu-aarch64 -L /usr/aarch64-linux-gnu "$build/bin/reduce_kernels_test"
