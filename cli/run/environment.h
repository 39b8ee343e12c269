/* The variables that a rank starts with. They are put together before the fork, since the child of
 * a process with threads may not allocate. */
#ifndef CLI_RUN_ENVIRONMENT_H
#define CLI_RUN_ENVIRONMENT_H

#include "run/cluster.h"

typedef struct run_environment {
    char **entries; /* "NAME=value", up to a NULL: the launcher's own, then the inherited ones */
    int own_count;
} run_environment;

/* Gives false and errno on failure. Needs run_environment_free either way. */
bool run_environment_make(run_environment *self, const run_options *options,
                          const run_cluster *cluster, const char *socket_name, int local_rank,
                          int restart_count);
void run_environment_free(run_environment *self);

#endif
