/* The command line of `muster run`. */
#ifndef CLI_RUN_OPTIONS_H
#define CLI_RUN_OPTIONS_H

#include <stdbool.h>

enum { RUN_MOST_RANKS = 4096, RUN_GO_ON = -1 };

typedef struct run_options {
    int ranks; /* on this machine */
    int spares;
    int nodes;
    int node_rank;
    int restarts;
    int grace_seconds;
    bool label;
    bool bind;
    bool share_gpu;
    bool torch;
    bool keep_going;
    const char *rendezvous; /* "host:port" */
    char **program;
} run_options;

/* A spare's local rank follows those of the ranks. */
static inline int run_count_processes(const run_options *options) {
    return options->ranks + options->spares;
}

/* Gives RUN_GO_ON, or the exit status after help or an error. */
int run_parse_options(int argc, char **argv, run_options *options);

#endif
