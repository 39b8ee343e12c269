#!/usr/bin/env bash
# Searches every state of each model, and shows that each planted bug is caught.
# usage: check.sh [MORE_DEFINITIONS], such as -DFRAMES=5
set -euo pipefail
models=$(realpath "$(dirname "$0")")

# usage: verify ERRORS MODEL [DEFINITIONS]
verify() {
    local expected=$1 model=$2 folder
    shift 2
    folder=$(mktemp -d)
    cd "$folder"
    spin "$@" -a "$models/$model.pml" >report &&
        cc "-O$((1 - expected))" -w -DSAFETY -DNOFAIR -o pan pan.c && ./pan -n -w22 >report
    if ! grep -q "errors: $expected$" report || grep -qE 'too small|out of memory' report; then
        cat report
        echo "FAIL $model $*; see $folder"
        return 1
    fi
    echo "ok   $model $*: $(grep -m1 -oE 'assertion violated|invalid end state \(|[0-9.e+]+ states, stored' report | tr -d '(')"
    rm -r "$folder"
}

export -f verify
export models
xargs -P "$(nproc)" -L1 bash -c "verify \"\$@\" $*" verify <<'LIST'
0 ring
1 ring -DBUG_NO_FENCE
1 ring -DBUG_NO_LAST_LOOK
1 ring -DBUG_READER_DOES_NOT_NOTIFY
1 ring -DBUG_SKIPPED_UNITS_NOT_COUNTED
LIST
