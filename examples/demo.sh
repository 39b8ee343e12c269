#!/bin/sh
# Trains a small network in a pipeline of processes: on the CPU, and on the GPU if there is one.
set -eu
bin=${1:?usage: demo.sh BUILD_DIR}/bin
stages=3

echo "== $stages stages on the CPU"
"$bin/muster" run -n $stages -- "$bin/example_pipeline" cpu

if ! gpus=$("$bin/example_pipeline" --count-gpus 2>&1); then
    echo "== Skipping the GPU. $gpus"
    exit 0
fi
gpus=$(echo "$gpus" | tail -n 1)
if [ "$gpus" -lt $stages ]; then
    echo "== $stages stages that share one GPU"
    set -- --share-gpu
else
    echo "== $stages stages with a GPU each"
    set --
fi
echo "Activations and gradients travel between device buffers; the arithmetic is on the host."
"$bin/muster" run -n $stages "$@" -- "$bin/example_pipeline" cuda
