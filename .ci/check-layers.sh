#!/bin/sh
# Includes point down the list of layers only, and programs see the public header alone.
set -u
above=
status=0
for layer in group gpu host health control op store base; do
    [ -z "$above" ] || ! grep -rnE "#include \"(${above#|})/" "src/$layer" || status=1
    above="$above|$layer"
done
! grep -rnE "#include [\"<](\.\./)*(src/)?(${above#|})/" cli examples bench || status=1
[ $status = 0 ] || echo "These includes point up or around the layers of docs/architecture.md."

# Prints "user definer" for each function or table that one file of src/gpu/ defines and another names.
gpu_uses() {
    find src/gpu -name '*.c' -exec awk '
        /^[a-z]/ && !/^(static|typedef|extern)/ && match($0, /mu_[a-z_0-9]+(\(| =)/) {
            name = substr($0, RSTART, RLENGTH)
            sub(/[( =]+$/, "", name)
            definer[name] = FILENAME
        }
        !/^ *\/?\*/ {
            for (i = split($0, words, /[^a-z_0-9]+/); i > 0; i--)
                used[FILENAME, words[i]]
        }
        END {
            for (use in used) {
                split(use, pair, SUBSEP)
                if (pair[2] in definer)
                    print pair[1], definer[pair[2]]
            }
        }' {} +
}
gpu_uses | tsort >/dev/null || { echo "These files of src/gpu/ need each other."; status=1; }
exit $status
