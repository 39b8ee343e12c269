/* What suspended groups hold, and how long resuming takes beside splitting them anew.
 *
 *   muster run -n 2 build/bin/bench_suspend [GROUPS]
 *
 * Each group has run a small sum and one of 8 MiB, and passed as much round a ring. Both timings
 * include doing that again, since NCCL connects, and CUDA IPC maps, on first use. */
#include "bench/cuda.h"

#include <stdio.h>
#include <stdlib.h>

enum { USUAL_GROUPS = 20, MOST_GROUPS = 100, ROUNDS = 3, MIB = 1 << 20, BYTES = 8 * MIB };

static bench_job job;
static muster_group *parent;
static muster_group *groups[MOST_GROUPS];
static int group_count = USUAL_GROUPS;
static char *data;

static void need(bench_status status) {
    if (status == BENCH_OK)
        return;
    fprintf(stderr, "%s\n", job.error);
    exit(EXIT_FAILURE);
}

static void check(muster_status status) {
    need(bench_muster_check(&job, status));
}

static void meet(void) {
    check(muster_barrier(parent, MUSTER_CALL(.flags = MUSTER_HOST_BUFFERS)));
}

static void use(muster_group *group) {
    int rank = muster_group_rank(group);
    int size = muster_group_size(group);
    muster_transfer ring[] = {
        {MUSTER_SEND, data, BYTES, MUSTER_U8, (rank + 1) % size, 0},
        {MUSTER_RECV, data + BYTES, BYTES, MUSTER_U8, (rank + size - 1) % size, 0}};
    check(muster_all_reduce(group, data, data, 1, MUSTER_U8, MUSTER_SUM, NULL));
    check(muster_all_reduce(group, data, data, BYTES, MUSTER_U8, MUSTER_SUM, NULL));
    check(muster_batch(group, ring, 2, NULL));
    check(muster_group_flush(group));
}

static void use_all(void) {
    for (int i = 0; i < group_count; i++)
        use(groups[i]);
}

static void make_all(void) {
    for (int i = 0; i < group_count; i++)
        check(muster_group_split(parent, 0, 0, &groups[i]));
    for (int i = 0; i < group_count; i++)
        check(muster_group_ready(groups[i], MUSTER_FOREVER));
    use_all();
}

static void close_all(void) {
    for (int i = 0; i < group_count; i++)
        check(muster_group_close(groups[i]));
}

/* The parent stays as it is, so that it and what NCCL keeps for the process cancel out. */
static void post_to_all(muster_status (*call)(muster_group *, const muster_call *)) {
    muster_work *works[MOST_GROUPS];
    int count = group_count;
    for (int i = 0; i < count; i++)
        check(call(groups[i], MUSTER_CALL(.work = &works[i])));
    for (int i = 0; i < count; i++) {
        check(muster_work_wait(works[i], MUSTER_FOREVER));
        muster_work_release(works[i]);
    }
}

static void suspend_all(void) {
    post_to_all(muster_group_suspend);
}

static void resume_all(void) {
    post_to_all(muster_group_resume);
    use_all();
}

static double milliseconds_of(void (*step)(void)) {
    meet();
    double start = bench_now();
    step();
    meet();
    return 1000 * (bench_now() - start);
}

static double used_mib(void) {
    size_t bytes = 0;
    need(bench_cuda_used_bytes(&job, &bytes));
    return (double)bytes / MIB;
}

static void run_round(double base_mib) {
    double making = milliseconds_of(make_all);
    double active = used_mib() - base_mib;
    double suspending = milliseconds_of(suspend_all);
    double suspended = used_mib() - base_mib;
    double resuming = milliseconds_of(resume_all);
    double closing = milliseconds_of(close_all);
    if (muster_group_rank(parent) == 0)
        printf("%10.0f %13.0f %9.0f %10.0f %9.0f %8.0f\n", active, suspended, making, suspending,
               resuming, closing);
}

int main(int argc, char **argv) {
    char *end = "";
    long wanted = argc > 1 ? strtol(argv[1], &end, 10) : USUAL_GROUPS;
    if (argc > 2 || *end || wanted < 1 || wanted > MOST_GROUPS)
        need(
            bench_error(&job, BENCH_FAILED, "usage: bench_suspend [GROUPS, 1 to %d]", MOST_GROUPS));
    group_count = (int)wanted;
    check(muster_group_open(MUSTER_OPTIONS(.device = "cuda"), &parent));
    check(muster_group_ready(parent, MUSTER_FOREVER));
    need(bench_cuda_open(&job, muster_group_device(parent)));
    need(bench_cuda_alloc(&job, 2 * (size_t)BYTES, (void **)&data));
    use(parent);
    meet();
    if (muster_group_rank(parent) == 0)
        printf("%d groups of %d ranks over %s; memory is that of rank 0's whole GPU\n"
               "active MiB suspended MiB   anew ms suspend ms resume ms close ms\n",
               group_count, muster_group_size(parent), muster_group_device_transport(parent));
    double base_mib = used_mib();
    for (int round = 0; round < ROUNDS; round++)
        run_round(base_mib);
    check(muster_group_close(parent));
    bench_cuda_free(data);
    bench_cuda_close(&job);
    return EXIT_SUCCESS;
}
