/* The process that hosts the store and is the parent of the ranks. */
#ifndef CLI_RUN_SUPERVISOR_H
#define CLI_RUN_SUPERVISOR_H

#include "run/options.h"

#include <signal.h>

typedef struct run_signals {
    sigset_t handled; /* blocked in the caller */
    sigset_t original_mask;
} run_signals;

/* Runs the job in a child of `front`, and gives its exit status. */
int run_supervise(const run_options *options, const run_signals *signals, pid_t front);

#endif
