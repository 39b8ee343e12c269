/* The command line of `muster bench` and of its peers. */
#ifndef CLI_BENCH_OPTIONS_H
#define CLI_BENCH_OPTIONS_H

#include "bench/measure.h"
#include "bench/sizes.h"

/* Indices into a list of names, each at most once, in the order given. */
typedef struct bench_choices {
    int items[BENCH_OPERATION_COUNT];
    int count;
} bench_choices;

typedef struct bench_options {
    bench_choices operations;
    bench_choices dtypes;
    bench_choices ops;
    bench_choices styles;
    bench_sizes sizes;
    bench_method method;
    const char *device;
    int timeout_ms;
    int peer;
    int ranks; /* to start on this machine; 0 under a launcher */
    bool heap;
    bool in_place;
    bool share_gpu;
    bool json;
    bool help;
    char error[512];
} bench_options;

/* False, with a sentence in `error`, if the arguments are wrong. */
bool bench_parse_options(bench_options *options, const bench_library *library, int argc,
                         char **argv);
void bench_print_help(const bench_library *library, const char *program);

#endif
