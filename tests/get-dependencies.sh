#!/bin/sh
# Gets the programs that the tests run muster against. A test whose program is absent is skipped.
# usage: get-dependencies.sh [MORE_PACKAGES]
set -eu
wanted="cmake make gcc libc6-dev python3 iproute2 libucx-dev openmpi-bin libopenmpi-dev mpich
        libmpich-dev $*"

if ! command -v dpkg-query >/dev/null; then
    echo "For all the tests to run, install your system's equivalents of:" $wanted
    exit 0
fi
missing=
for package in $wanted; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ] && apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing; then
    exit 0
fi
echo "For all the tests to run: sudo apt-get install$missing"
