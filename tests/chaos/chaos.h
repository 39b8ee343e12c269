/* Kills, freezes or aborts a random rank at a random moment of a job that opens, computes, splits,
 * shrinks and closes. No survivor may hang, crash, get MUSTER_OK over wrong data or blame the wrong
 * rank, and all who shrink must agree. Link `test_chaos`.
 *
 * TEST_SEED is the first run's seed, TEST_RUNS the number of runs, and TEST_VERBOSE=1 prints what
 * each rank saw. */
#ifndef TESTS_CHAOS_CHAOS_H
#define TESTS_CHAOS_CHAOS_H

#include "muster.h"

/* Zero in each field describes a host group. */
typedef struct chaos_target {
    const char *device;
    void (*start)(int rank); /* on each rank, before the clock starts */
    /* Where buffers live; set all three or none. They are allocated after `start` and never freed.
     * Copies are over when they return, and may wait for the default stream. */
    void *(*allocate)(size_t bytes);
    void (*upload)(void *buffer, const void *from, size_t bytes);
    void (*download)(void *to, const void *buffer, size_t bytes);
    int most_ranks;           /* 0: 5; runs have 2 or more */
    int64_t liveness_ms;      /* 0: 1000 */
    int64_t longest_stage_us; /* the fault comes up to this long after its stage began; 0: 3000 */
} chaos_target;

void chaos_run(const chaos_target *chosen, int runs);

#endif
