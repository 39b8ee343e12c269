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
exit $status
