#include "run/cores.h"

#include "run/system.h"

#include <stdio.h>
#include <stdlib.h>

static int read_topology(int cpu, const char *property, int fallback) {
    char path[96];
    char text[32];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/%s", cpu, property);
    run_read_file(path, text, sizeof text);
    return *text ? (int)strtol(text, NULL, 10) : fallback;
}

static int compare_cpus(const void *left, const void *right) {
    const run_cpu *a = left;
    const run_cpu *b = right;
    if (a->package != b->package)
        return a->package - b->package;
    return a->core != b->core ? a->core - b->core : a->number - b->number;
}

bool run_cores_read(run_cores *cores) {
    cpu_set_t allowed;
    cores->cpu_count = cores->core_count = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        return run_say("cannot list the processors to bind to: %m");
    /* Until they are counted, cores go by the number of their first thread. */
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed))
            cores->cpus[cores->cpu_count++] =
                (run_cpu){cpu, read_topology(cpu, "physical_package_id", 0),
                          read_topology(cpu, "thread_siblings_list", cpu)};
    }
    qsort(cores->cpus, (size_t)cores->cpu_count, sizeof *cores->cpus, compare_cpus);
    for (int i = 0, previous = -1; i < cores->cpu_count; i++) {
        cores->core_count += cores->cpus[i].core != previous;
        previous = cores->cpus[i].core;
        cores->cpus[i].core = cores->core_count - 1;
    }
    return true;
}

cpu_set_t run_cores_share(const run_cores *cores, int local_rank, int ranks) {
    bool by_core = ranks <= cores->core_count;
    int units = by_core ? cores->core_count : cores->cpu_count;
    int first = local_rank * units / ranks;
    int end = (local_rank + 1) * units / ranks;
    cpu_set_t share;
    CPU_ZERO(&share);
    for (int i = 0; i < cores->cpu_count; i++) {
        int unit = by_core ? cores->cpus[i].core : i;
        if (unit == first || (unit > first && unit < end))
            CPU_SET(cores->cpus[i].number, &share);
    }
    return share;
}
