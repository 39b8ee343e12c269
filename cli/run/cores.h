/* Sharing out the processors that this process may use. */
#ifndef CLI_RUN_CORES_H
#define CLI_RUN_CORES_H

#include <sched.h>
#include <stdbool.h>

typedef struct run_cpu {
    int number;
    int package;
    int core; /* counted from 0 over all packages */
} run_cpu;

typedef struct run_cores {
    run_cpu cpus[CPU_SETSIZE]; /* neighbours are adjacent */
    int cpu_count;
    int core_count;
} run_cores;

bool run_cores_read(run_cores *cores);
/* Whole cores while there are enough, then hardware threads, which are shared if they must be. */
cpu_set_t run_cores_share(const run_cores *cores, int local_rank, int ranks);

#endif
