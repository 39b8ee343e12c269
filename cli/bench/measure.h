/* The measuring core: times one case of any library, and verifies what the timed calls left. */
#ifndef CLI_BENCH_MEASURE_H
#define CLI_BENCH_MEASURE_H

#include "bench/buffers.h"

enum { BENCH_MOST_BATCHES = 1000 };

/* Zero in `batches` and `iterations` leaves them to fit `seconds`. */
typedef struct bench_method {
    double seconds; /* about how long the timed calls of one case take together */
    int batches;
    int iterations; /* calls in a batch */
    bool rewrite;   /* dirty the input before each call, inside the timed loop */
    bool read;      /* read the output after each call, inside the timed loop */
    bool alone;     /* time each call by itself, after the rewrite and a barrier */
} bench_method;

/* Seconds for each call, on each batch's slowest rank. A ping-pong's call is half a round trip. */
typedef struct bench_result {
    size_t bytes;
    int batches;
    int iterations;
    double median;
    double fastest;
    double slowest;
    double host; /* the median time until a call returns; a stream's is the sender's */
} bench_result;

/* A collective. Unless it gives BENCH_FAILED, all ranks get the same status and result. */
bench_status bench_measure(bench_job *job, bench_buffers *buffers, const bench_case *what,
                           const bench_method *method, bench_result *result);

#endif
