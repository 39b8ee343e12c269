#!/usr/bin/env bash
# Builds a release, and keeps what later ones must stay compatible with, in a folder of its version:
#   sources.tar.gz  its header and examples; `git get-tar-commit-id` gives the commit
#   dumps/          the flight recorders of three ranks, after the mismatch in record.c
#   trace.txt       what its own `muster trace` says of them
#   finished.store  the file store that the same job left
#   killed.store    that of a job whose ranks were all killed
# The tests need no history, since they read only that folder. 0.1.0/ is from `record.sh 0bf6d6f`.
set -euo pipefail
commit=${1:?usage: record.sh COMMIT}
here=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
archive() { git -C "$here/../.." archive "$@"; }

archive "$commit" | tar -x -C "$scratch"
cd "$scratch"
cmake -S . -B build -DMUSTER_EXTRAS=OFF
cmake --build build --parallel "$(nproc)"
cc "$here/record.c" -Iinclude -Lbuild/lib -lmuster -Wl,-rpath,"$scratch/build/lib" -o record
PATH=$scratch/build/bin:$PATH

MUSTER_TRACE_DIR=recorded muster run -n 3 ./record finished
muster run -n 3 ./record killed || test -e killed.store.live

release=$here/$(muster --version | cut -d ' ' -f 2)
mkdir -p "$release/dumps"
cp recorded/*/rank_*.json "$release/dumps"
cp finished.store killed.store "$release"
muster trace recorded >"$release/trace.txt"
archive --format=tar.gz "$commit" include examples >"$release/sources.tar.gz"
