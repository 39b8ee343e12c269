/* The measuring core over a library that goes wrong in chosen ways. */
#include "bench/measure.h"
#include "support/job.h"

#include <string.h>

enum { RANKS = 3, BYTES = 3 * 65536, CHUNK = 4096 };

static const bench_method method = {.batches = 2, .iterations = 2};

static enum { SOUND, FLIP_LAST_BIT, MISPLACE_CHUNK, IDLE_ONCE_WARM, OTHER_OP } fault;
static int culprit;
static int calls_made;
static bench_buffers buffers;

static bench_status faulty_call(bench_job *job, const bench_call *call) {
    bool is_own_traffic = call->dtype == MUSTER_F64; /* the core's */
    if (is_own_traffic)
        return bench_muster.call(job, call);
    if (fault == IDLE_ONCE_WARM && ++calls_made > method.iterations)
        return BENCH_OK;
    bench_call altered = *call;
    if (fault == OTHER_OP)
        altered.op = call->op == MUSTER_MIN ? MUSTER_MAX : MUSTER_MIN;
    BENCH_TRY(bench_muster.call(job, &altered));
    if (job->rank != culprit || call->kind == BENCH_SEND)
        return BENCH_OK;
    if (fault == FLIP_LAST_BIT)
        buffers.out.host[buffers.out.bytes - 1] ^= 1;
    if (fault == MISPLACE_CHUNK)
        memcpy(buffers.out.host + CHUNK, buffers.out.host, CHUNK);
    return BENCH_OK;
}

static bench_job open_job(void) {
    static bench_library library;
    library = bench_muster;
    library.call = faulty_call;
    bench_job job = {.library = &library};
    CHECK_EQ(library.open(&job), BENCH_OK);
    return job;
}

static bench_status measure(bench_job *job, const bench_operation *operation, muster_op op) {
    bench_case what = {operation, BYTES, MUSTER_I32, op, .peer = 1};
    bench_result result;
    calls_made = 0;
    return bench_measure(job, &buffers, &what, &method, &result);
}

static void close_job(bench_job *job) {
    bench_buffers_free(&buffers);
    bench_close(job, false);
}

RANKS_TEST(wrong_data_on_one_rank_fails_every_operation_on_all, RANKS) {
    bench_job job = open_job();
    for (int i = 0; i < BENCH_OPERATION_COUNT; i++) {
        const bench_operation *operation = &bench_operations[i];
        if (operation->kind == BENCH_BARRIER)
            continue;
        culprit = operation->traits & BENCH_TO_ROOT ? 0 : 1;
        fault = SOUND;
        CHECK_EQ(measure(&job, operation, MUSTER_SUM), BENCH_OK);
        for (fault = FLIP_LAST_BIT; fault <= MISPLACE_CHUNK; fault++) {
            CHECK_EQ(measure(&job, operation, MUSTER_SUM), BENCH_WRONG);
            CHECK_TEXT(job.error, operation->name, culprit ? "rank 1" : "rank 0", "wrong data");
        }
    }
    close_job(&job);
}

RANKS_TEST(the_warm_up_does_not_stand_in_for_timed_calls, RANKS) {
    bench_job job = open_job();
    fault = IDLE_ONCE_WARM;
    CHECK_EQ(measure(&job, bench_find_operation("all_gather"), MUSTER_SUM), BENCH_WRONG);
    close_job(&job);
}

RANKS_TEST(an_all_reduce_in_place_is_verified, RANKS) {
    bench_job job = open_job();
    bench_case what = {bench_find_operation("all_reduce"), BYTES, MUSTER_I32, .in_place = true};
    bench_method rewriting = method;
    bench_result result;
    rewriting.rewrite = true;
    CHECK_EQ(bench_measure(&job, &buffers, &what, &rewriting, &result), BENCH_OK);
    CHECK(buffers.call.in == buffers.call.out);
    fault = IDLE_ONCE_WARM;
    CHECK_EQ(bench_measure(&job, &buffers, &what, &rewriting, &result), BENCH_WRONG);
    close_job(&job);
}

RANKS_TEST(another_reduction_than_the_one_asked_for_is_caught, RANKS) {
    bench_job job = open_job();
    fault = OTHER_OP;
    for (muster_op op = MUSTER_SUM; op <= MUSTER_BXOR; op++)
        CHECK_EQ(measure(&job, bench_find_operation("all_reduce"), op), BENCH_WRONG);
    close_job(&job);
}
