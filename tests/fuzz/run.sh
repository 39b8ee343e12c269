#!/usr/bin/env bash
# Builds the fuzz targets with clang, and runs each for a while. What they learn is kept in the
# build folder for the next run, and so is an input that fails.
# usage: run.sh BUILD_DIR SECONDS [TARGET...]
set -euo pipefail
here=$(realpath "$(dirname "$0")")
build=$(realpath -m "${1:?usage: run.sh BUILD_DIR SECONDS [TARGET...]}")
seconds=${2:?}
shift 2
[[ $# -gt 0 ]] || set -- $(basename -s .c "$here"/*.c)

cmake -S "$here/../.." -B "$build" -DCMAKE_C_COMPILER=clang -DMUSTER_WERROR=ON \
    -DCMAKE_BUILD_TYPE=Fuzz -DCMAKE_C_FLAGS_FUZZ="${FUZZ_FLAGS:--O1} -gline-tables-only" \
    -DMUSTER_SANITIZE=fuzzer-no-link,address,undefined >/dev/null
cmake --build "$build" --parallel "$(nproc)" --target fuzzers >/dev/null
"$here/seeds.py" "$build/corpus"

fuzz() {
    local seeds=()
    [[ $1 != dumps ]] || seeds=("$here/../observing/fixtures")
    mkdir -p "$build/corpus/$1"
    cd "$build"
    if ! "bin/fuzz_$1" "corpus/$1" "${seeds[@]}" -dict="$here/$1.dict" -max_total_time="$seconds" \
        -max_len=2048 -timeout=20 -close_fd_mask=2 -artifact_prefix="$build/$1-" 2>"$1.log"; then
        grep -vE '^#[0-9]|NEW_FUNC' "$1.log" | tail -n 60
        return 1
    fi
    echo "ok   $1: $(grep -E '^#[0-9]+\s+DONE' "$1.log" | awk '{ print substr($1, 2), "inputs,", $4, "edges" }')"
}

export -f fuzz
export here build seconds
printf '%s\n' "$@" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$1"' fuzz
