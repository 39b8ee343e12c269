#!/bin/sh
# Compiles the kernel to reduce.ptx.inc, which is committed so that building needs no GPU compiler.
# usage: generate.sh          needs clang, and no CUDA toolkit
#        generate.sh --check  fails if the file is older than its sources, or ptxas refuses it
set -eu
cd "$(dirname "$0")"
stamp="/* Made by generate.sh from sources with the checksum $(cat ./*.h entry.cu | cksum). */"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

if [ "${1:-}" != --check ]; then
    # The oldest PTX and GPU that CUDA 11.7 and clang share. Fusing would change the results.
    clang -x cuda --cuda-device-only --cuda-gpu-arch=sm_50 -nocudainc -nocudalib \
        --cuda-path="$scratch" -Xclang -target-feature -Xclang +ptx60 -O2 -fno-unroll-loops \
        -ffp-contract=off -Wall -Werror -I../../.. -I../../../../include -S -o "$scratch/ptx" entry.cu
    {
        echo "$stamp"
        sed -e 's|[[:space:]]*//.*||' -e 's/[[:space:]]\{1,\}/ /g' -e 's/^ //' -e '/^$/d' \
            -e 's/"/\\"/g' -e 's/.*/"&\\n"/' "$scratch/ptx"
    } >reduce.ptx.inc
fi

if [ "$(head -n 1 reduce.ptx.inc)" != "$stamp" ]; then
    echo "The kernel's sources have changed: run $PWD/generate.sh" >&2
    exit 1
fi
if ! command -v ptxas >/dev/null; then
    echo "skipping: the kernel is not assembled, as there is no ptxas"
    exit 0
fi
sed -e 1d -e 's/^"//' -e 's/\\n"$//' -e 's/\\"/"/g' reduce.ptx.inc >"$scratch/reduce.ptx"
ptxas --gpu-name sm_90 --verbose --warning-as-error --warn-on-local-memory-usage \
    --output-file "$scratch/cubin" "$scratch/reduce.ptx"
