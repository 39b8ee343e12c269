#!/bin/sh
# usage: bind.sh "CPUS_OF_RANK_0 CPUS_OF_RANK_1 ..." PROGRAM [ARGUMENTS]
# Binds a rank in the same way under every launcher.
rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$RANK}}
cpus=$(echo "$1 " | cut -d ' ' -f $((rank + 1)))
shift
exec taskset -c "$cpus" "$@"
