/* `muster check`: what one rank knows as it goes through the steps. */
#ifndef CLI_CHECK_CHECK_H
#define CLI_CHECK_CHECK_H

#include "bench/library.h"

typedef enum check_component {
    CHECK_CUDA,
    CHECK_NCCL,
    CHECK_UCX,
    CHECK_COMPONENTS
} check_component;

/* What a rank can load. It travels between ranks as bytes. */
typedef struct check_inventory {
    bool found[CHECK_COMPONENTS];
    char text[CHECK_COMPONENTS][512]; /* what was found, or why not */
} check_inventory;

typedef struct check {
    const char *device; /* NULL: the GPUs if there are any */
    int64_t timeout_ms;
    size_t bytes;  /* at which bandwidth is measured */
    int own_ranks; /* that this command started; 0 under a launcher */
    bool share_gpu;

    bench_job host; /* the CPU group */
    check_inventory inventory;
    bool host_connected; /* host buffers reach every rank */
    int problems;
} check;

/* ---- findings.c ---- */

/* A line of the report, from rank 0 alone. */
void check_say(const check *c, const char *topic, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* These come from any rank, and name it. */
void check_say_as_rank(const check *c, const char *topic, const char *text);
void check_problem(check *c, const char *what, const char *cure);
/* A job's error, with the cure for its kind. */
void check_failure(check *c, const bench_job *job, bench_status status);

/* ---- survey.c ---- */

void check_take_inventory(check *c);
/* A collective: sets `fact` if any rank has it set. */
bench_status check_is_anywhere(check *c, bool *fact);
/* Lists the transports, and sets host_connected. */
bench_status check_transports(check *c);
/* Reports each machine whose libraries differ from rank 0's. */
bench_status check_compare_machines(check *c);

/* ---- speed.c ---- */

bench_status check_host_speed(check *c);
/* Reports the GPUs' problems itself; the status is the CPU group's. */
bench_status check_gpus(check *c);

#endif
