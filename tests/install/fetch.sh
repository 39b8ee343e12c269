#!/usr/bin/env bash
# Builds a user's project that fetches this working tree by a git URL, with clang and -Werror.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
source "$root/tests/install/scratch.sh"

git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from=- --ignore-failed-read -c | as_user tar -C "$scratch" -x --one-top-level=muster
as_user sh -c 'cd muster && git init -q -b main && git add . &&
               git -c user.name=test -c user.email=test@localhost commit -qm test'

CC=clang CXX=clang++ CFLAGS=-O0 build_and_run_project -DMUSTER_URL="file://$scratch/muster" -DMUSTER_WERROR=ON
echo "FetchContent works."
