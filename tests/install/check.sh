#!/usr/bin/env bash
# Uses an installed muster as a new user would: outside the checkout, and not as root.
# usage: check.sh PREFIX
set -euo pipefail
prefix=$(realpath "${1:?usage: check.sh PREFIX}")
source "$(dirname "$0")/scratch.sh"

cp -r "$prefix" "$scratch/moved"
chmod -R a+rX moved
export PATH=$scratch/moved/bin:$PATH
PKG_CONFIG_PATH=$(dirname "$(find "$scratch/moved" -name muster.pc)")
export PKG_CONFIG_PATH
libdir=$(pkg-config --variable=libdir muster)
read -ra cflags <<<"$(pkg-config --cflags muster)"
read -ra libs <<<"$(pkg-config --libs muster)"
read -ra static_libs <<<"$(pkg-config --static --libs-only-other --libs-only-l muster)"

expect() {
    [[ $2 == "$3" ]] || { printf '%s: got "%s", not "%s"\n' "$1" "$2" "$3" >&2 && exit 1; }
}

foreign_names() {
    nm --defined-only --extern-only "$@" | awk 'NF == 3 && $3 !~ /^muster_/ { print $3 }'
}

completions() {
    local COMP_WORDS=(muster "$@") COMP_CWORD=$# COMPREPLY
    set +eu
    _muster muster "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    echo "${COMPREPLY[*]}"
}

expect version "$(as_user muster --version)" "muster $(pkg-config --modversion muster)"
expect "shared exports" "$(foreign_names --dynamic "$libdir/libmuster.so")" ""
expect "static exports" "$(foreign_names "$libdir/libmuster.a")" ""
expect dependencies "$(objdump -p "$libdir/libmuster.so" | grep NEEDED |
    grep -vE ' (libc|libdl|libpthread|ld-linux.*)\.so')" ""

strict=(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wundef -Werror -fsyntax-only "${cflags[@]}")
for compiler in gcc clang; do
    $compiler -std=c99 -Wstrict-prototypes "${strict[@]}" project/app.c
    $compiler -std=c++11 -Wold-style-cast "${strict[@]}" project/app.cpp
    $compiler -std=c++20 "${strict[@]}" project/app.cpp
done

as_user cc project/app.c "${cflags[@]}" "${libs[@]}" "-Wl,-rpath,$libdir" -o shared
as_user cc project/app.c "${cflags[@]}" "$libdir/libmuster.a" "${static_libs[@]/-lmuster/-lc}" -o static
for program in ./shared ./static; do
    expect "$program" "$(as_user muster run -n 4 $program)" "4 ranks add up to 6"
done

build_and_run_project -DCMAKE_PREFIX_PATH="$scratch/moved"

expect "man page" "$(groff -man -ww -z moved/share/man/man1/muster.1 2>&1)" ""
source moved/share/bash-completion/completions/muster
expect commands "$(completions st)" status
expect options "$(completions run -n 2 --grace = 5 --rendezvous head : 1 --n)" \
    "--nproc-per-node --nnodes --node-rank"
expect "an option's value" "$(completions bench -s '')" ""
expect devices "$(completions check --device cu)" cuda
expect operations "$(completions bench --json all_t)" "all_to_all all_to_all_v"
expect programs "$(completions run --label -n 2 muste)" muster
expect "a program's options" "$(completions run -n 2 ./train --n)" ""
echo "The installed package works."
