/* `muster check`: what one rank knows as it goes through the steps. */
#ifndef CLI_CHECK_CHECK_H
#define CLI_CHECK_CHECK_H

#include "bench/library.h"
#include "check/links.h"

#include <stdio.h>

typedef enum check_component {
    CHECK_CUDA,
    CHECK_NCCL,
    CHECK_UCX,
    CHECK_RDMA,
    CHECK_COMPONENTS
} check_component;

enum { CHECK_TEXT_CAPACITY = 1024, CHECK_HOST_CAPACITY = 64 };

/* What a rank can use. It travels between ranks as bytes. */
typedef struct check_inventory {
    bool found[CHECK_COMPONENTS];
    char text[CHECK_COMPONENTS][CHECK_TEXT_CAPACITY]; /* what was found, or why not */
} check_inventory;

/* Items of a JSON array, each after a comma. */
typedef struct check_json_list {
    FILE *stream;
    char *text;
    size_t length;
} check_json_list;

typedef struct check {
    const char *device; /* NULL: the GPUs if there are any */
    int64_t timeout_ms;
    size_t bytes;  /* at which bandwidth is measured */
    int own_ranks; /* that this command started; 0 under a launcher */
    bool share_gpu;
    bool all_pairs; /* however many ranks there are */
    bool json;

    bench_job host; /* the CPU group */
    check_inventory inventory;
    bool has_rdma_adapter; /* usable or not */
    int local_ranks;
    bool leads_its_machine;
    char (*host_names)[CHECK_HOST_CAPACITY]; /* of all ranks */
    int problems;
    int warnings;
    check_json_list findings;
    check_json_list links;
} check;

static inline const char *check_topic(const bench_job *job) {
    return job->stream ? "gpu" : "host";
}

/* For the ranks' own talk, on a group of either kind. */
#define CHECK_ON_HOST MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)

/* ---- findings.c ---- */

/* False when out of memory. */
bool check_begin_report(check *c);
/* A line of the report, from rank 0 alone. */
void check_say(const check *c, const char *topic, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* These come from any rank, and name it. Only a problem fails the check. */
void check_say_as_rank(const check *c, const char *topic, const char *text);
void check_warn(check *c, const char *cure, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void check_problem(check *c, const char *what, const char *cure);
/* From rank 0, about other ranks. */
void check_warn_of_job(check *c, const char *cure, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* A job's error, with the cure for its kind. */
void check_failure(check *c, const bench_job *job, bench_status status);
void check_record_link(const check *c, const bench_job *job, const check_link *link);
/* A collective, unless `status`, the CPU group's, is bad. Returns whether the check has passed. */
bool check_end_report(check *c, bench_status status);

/* ---- survey.c ---- */

enum { CHECK_HOST_TRANSPORTS = 3 };
extern const char *const check_host_transports[CHECK_HOST_TRANSPORTS];

void check_take_inventory(check *c);
/* A collective: sets `fact` if any rank has it set. */
bench_status check_is_anywhere(check *c, bool *fact);
/* Learns which ranks are where, and reports each machine that differs from rank 0's. */
bench_status check_survey_machines(check *c);
void check_list_transports(const check *c);

/* ---- machine.c ---- */

void check_find_rdma(check *c);
void check_network(check *c);
void check_dev_shm(check *c);

/* ---- nccl_settings.c ---- */

bench_status check_nccl_settings_agree(check *c);
void check_nccl_settings_are_safe(check *c);

/* ---- pairs.c, groups.c: steps for a group of either kind ---- */

bench_status check_pairs(check *c, bench_job *job);
bench_status check_exchange(const check *c, bench_job *job);
bench_status check_many_groups(const check *c, bench_job *job);
bench_status check_graph(const check *c, bench_job *job);
bench_status check_abort(const check *c, bench_job *job);

/* ---- speed.c ---- */

bench_status check_host_speed(check *c);
bench_status check_gpu_speed(const check *c, bench_job *job);

/* ---- gpus.c ---- */

/* Reports the GPUs' problems itself; the status is the CPU group's. */
bench_status check_gpus(check *c);

#endif
