/* What a training job does with groups: it opens many, captures them in graphs, and aborts them. */
#include "check/check.h"

#include "bench/cuda.h"
#include "check/words.h"

enum { GROUPS = 12, REPLAYS = 3, SUM_BYTES = 64 << 10 };

static bench_status post_sum(bench_job *job, check_words *words) {
    bench_call sum = {.kind = BENCH_ALL_REDUCE, .in = words->data, .out = words->data};
    sum.count = words->count;
    sum.dtype = MUSTER_U32;
    sum.op = MUSTER_SUM;
    return bench_muster.call(job, &sum);
}

/* Each rank put in its rank and `offset` as the first word. */
static bench_status verify_sum(bench_job *job, check_words *words, uint32_t offset,
                               const char *origin) {
    uint32_t size = job->size;
    uint32_t first = (uint32_t)((uint64_t)size * (size - 1) / 2) + size * offset;
    BENCH_TRY(bench_finish(job));
    return check_words_verify(words, job, first, size, origin);
}

static bench_status run_sum(bench_job *job, check_words *words) {
    BENCH_TRY(check_words_fill(words, job, job->rank, 1));
    BENCH_TRY(post_sum(job, words));
    return verify_sum(job, words, 0, "an all-reduce");
}

/* The child borrows the parent's stream. */
static bench_status split(const bench_job *parent, int color, bench_job *child) {
    muster_group *group = NULL;
    *child = *parent;
    muster_status status = muster_group_split(parent->state, color, parent->rank, &group);
    child->state = group;
    child->rank = muster_group_rank(group);
    child->size = muster_group_size(group);
    return bench_muster_check(child, status == MUSTER_OK ? muster_group_ready(group, MUSTER_FOREVER)
                                                         : status);
}

static bench_status pass_up(bench_job *parent, const bench_job *child, const char *step,
                            bench_status status) {
    if (status == BENCH_OK)
        return BENCH_OK;
    parent->code = child->code;
    return bench_error(parent, status, "%s: %s", step, child->error);
}

/* ---- Many groups ---- */

/* Blocks of 2, 4 and 8 neighbours, as tensor parallelism makes, and the strides across them. */
static int color_in(int group, int rank) {
    int width = 2 << group / 2 % 3;
    return group % 2 ? rank % width : rank / width;
}

static bench_status open_many(bench_job *job, bench_job *children, check_words *words) {
    BENCH_TRY(check_words_make(words, job, SUM_BYTES));
    for (int i = 0; i < GROUPS; i++) {
        char step[32];
        snprintf(step, sizeof step, "in group %d of %d", i + 1, GROUPS);
        bench_status status = split(job, color_in(i, job->rank), &children[i]);
        if (status == BENCH_OK)
            status = run_sum(&children[i], words);
        BENCH_TRY(pass_up(job, &children[i], step, status));
    }
    return bench_muster_check(job, muster_barrier(job->state, CHECK_ON_HOST));
}

bench_status check_many_groups(const check *c, bench_job *job) {
    bench_job children[GROUPS] = {0};
    check_words words = {0};
    size_t before = 0;
    size_t after = 0;
    if (job->stream)
        BENCH_TRY(bench_cuda_used_bytes(job, &before));
    double start = bench_now();
    bench_status status = open_many(job, children, &words);
    double seconds = bench_now() - start;
    if (status == BENCH_OK && job->stream)
        status = bench_cuda_used_bytes(job, &after);
    for (int i = 0; i < GROUPS && status != BENCH_OK; i++)
        muster_group_abort(children[i].state, job->error);
    for (int i = 0; i < GROUPS; i++)
        muster_group_close(children[i].state);
    BENCH_TRY(check_words_free(&words, job, status));
    char memory[64] = "";
    if (job->stream)
        snprintf(memory, sizeof memory, " and %.0f MiB of rank 0's GPU",
                 ((double)after - (double)before) / (1 << 20));
    check_say(c, check_topic(job), "%d groups at once took %.2f s%s, data verified", GROUPS,
              seconds, memory);
    return BENCH_OK;
}

/* ---- A graph ---- */

static bench_status capture_and_replay(bench_job *job, check_words *words, void **graph) {
    BENCH_TRY(check_words_make(words, job, SUM_BYTES));
    BENCH_TRY(run_sum(job, words));
    BENCH_TRY(bench_cuda_begin_capture(job));
    bench_status posted = post_sum(job, words);
    bench_job ending = *job; /* its error must not replace the first */
    bench_status ended = bench_cuda_end_capture(&ending, graph);
    BENCH_TRY(posted);
    BENCH_TRY(pass_up(job, &ending, "capturing an all-reduce", ended));
    for (uint32_t replay = 1; replay <= REPLAYS; replay++) {
        BENCH_TRY(check_words_fill(words, job, job->rank + replay, 1));
        BENCH_TRY(bench_cuda_replay(job, *graph));
        BENCH_TRY(bench_cuda_wait(job));
        BENCH_TRY(verify_sum(job, words, replay, "a graph's all-reduce"));
    }
    return BENCH_OK;
}

bench_status check_graph(const check *c, bench_job *job) {
    check_words words = {0};
    void *graph = NULL;
    bench_status status = capture_and_replay(job, &words, &graph);
    bench_cuda_destroy_graph(graph);
    BENCH_TRY(check_words_free(&words, job, status));
    check_say(c, "gpu", "a graph of an all-reduce replayed %d times, data verified", REPLAYS);
    return BENCH_OK;
}

/* ---- An abort ---- */

/* The last rank aborts instead of joining an all-reduce in which the others wait. */
static bench_status abort_under_a_sum(bench_job *job, bench_job *doomed, check_words *words,
                                      double *start) {
    bool aborts = job->rank == job->size - 1;
    muster_work *work = NULL;
    BENCH_TRY(split(job, 0, doomed));
    BENCH_TRY(run_sum(doomed, words));
    if (!aborts)
        BENCH_TRY(bench_muster_check(
            doomed,
            muster_all_reduce(doomed->state, words->data, words->data, words->count, MUSTER_U32,
                              MUSTER_SUM, MUSTER_CALL(.work = &work, .stream = job->stream))));
    muster_status status = muster_barrier(job->state, CHECK_ON_HOST);
    *start = bench_now();
    if (status == MUSTER_OK && aborts)
        muster_group_abort(doomed->state, "muster check tries an abort");
    if (status == MUSTER_OK)
        status =
            aborts ? muster_group_flush(doomed->state) : muster_work_wait(work, MUSTER_FOREVER);
    muster_work_release(work);
    if (status == MUSTER_OK)
        return bench_error(doomed, BENCH_WRONG, "an aborted group reported success");
    return status == MUSTER_ERR_ABORTED ? BENCH_OK : bench_muster_check(doomed, status);
}

static bench_status abort_and_go_on(const check *c, bench_job *job, check_words *words) {
    bench_job doomed = {0};
    double start = 0;
    BENCH_TRY(check_words_make(words, job, SUM_BYTES));
    bench_status status = abort_under_a_sum(job, &doomed, words, &start);
    double failed = bench_now();
    if (status != BENCH_OK)
        muster_group_abort(doomed.state, doomed.error);
    muster_status closed = muster_group_close(doomed.state);
    double ended = bench_now();
    if (status == BENCH_OK && closed != MUSTER_ERR_ABORTED)
        status = bench_muster_check(&doomed, closed);
    BENCH_TRY(pass_up(job, &doomed, "trying an abort", status));
    BENCH_TRY(run_sum(job, words));
    check_say(c, check_topic(job),
              "an abort reached rank 0 in %.1f ms, closing took %.1f ms, and the parent went on",
              (failed - start) * 1e3, (ended - failed) * 1e3);
    return BENCH_OK;
}

bench_status check_abort(const check *c, bench_job *job) {
    check_words words = {0};
    return check_words_free(&words, job, abort_and_go_on(c, job, &words));
}
