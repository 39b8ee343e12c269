#include "bench/measure.h"

#include "bench/cuda.h"
#include "bench/pattern.h"

#include <math.h>
#include <stdlib.h>

enum {
    USUAL_BATCHES = 15,
    FEWEST_BATCHES = 3,
    MOST_ITERATIONS = 1 << 20,
    /* A GPU's bursts stay short enough that no queue fills and makes the host wait. Those of small
     * calls have one length, so that host times compare whatever the device's speed. */
    LONGEST_GPU_BURST = 32,
    SMALL_GPU_BURST = 20,
    SMALL_BYTES = 65536,
};

typedef struct trial {
    bench_job *job;
    bench_buffers *buffers;
    const bench_case *what;
    const bench_method *method;
    bench_call calls[2]; /* one iteration of this rank */
    int call_count;
} trial;

typedef struct batch_times {
    double total;
    double host;
} batch_times;

static void plan_calls(trial *t) {
    t->calls[0] = t->calls[1] = t->buffers->call;
    t->call_count = bench_takes_part(t->job, t->what);
    if (t->what->operation->kind != BENCH_SEND)
        return;
    t->calls[t->job->rank == 0 ? 1 : 0].kind = BENCH_RECV;
    if (t->what->operation->traits & BENCH_ECHOED)
        t->call_count *= 2;
}

static bench_status make_calls(const trial *t, int iterations) {
    bench_status (*call)(bench_job *, const bench_call *) = t->job->library->call;
    bool rewrites = t->method->rewrite && !t->method->alone;
    for (int i = 0; i < iterations; i++) {
        for (int step = 0; step < t->call_count; step++) {
            if (rewrites && t->calls[step].kind != BENCH_RECV)
                bench_buffers_rewrite(t->buffers, t->what);
            BENCH_TRY(call(t->job, &t->calls[step]));
            if (t->method->read && t->calls[step].kind != BENCH_SEND)
                bench_buffers_read(t->buffers);
        }
    }
    return BENCH_OK;
}

/* Gives all ranks the gravest status and the longest times. Being a barrier, it also starts the
 * next batch. */
static bench_status agree(const trial *t, bench_status own, batch_times *times) {
    if (own == BENCH_FAILED)
        return own;
    double values[] = {times->total, times->host, own, own == BENCH_OK ? -1 : t->job->rank};
    if (bench_maximum(t->job, values, sizeof values / sizeof values[0]) != BENCH_OK)
        return BENCH_FAILED;
    *times = (batch_times){values[0], values[1]};
    bench_status gravest = (bench_status)values[2];
    if (gravest == own)
        return own;
    return bench_error(t->job, gravest, "rank %.0f %s %s of %zu bytes", values[3],
                       gravest == BENCH_WRONG ? "got wrong data from" : "cannot run",
                       t->what->operation->name, t->buffers->total_bytes);
}

static bench_status time_on_cpu(const trial *t, int iterations, batch_times *times) {
    double start = bench_now();
    BENCH_TRY(make_calls(t, iterations));
    times->host = times->total = bench_now() - start;
    return BENCH_OK;
}

/* The barrier keeps one rank's rewrite out of the time that another waits for it. */
static bench_status time_alone(const trial *t, int iterations, batch_times *times) {
    static const bench_call barrier = {.kind = BENCH_BARRIER, .dtype = MUSTER_F32};
    for (int i = 0; i < iterations; i++) {
        if (t->method->rewrite)
            bench_buffers_rewrite(t->buffers, t->what);
        BENCH_TRY(t->job->library->call(t->job, &barrier));
        batch_times one;
        BENCH_TRY(time_on_cpu(t, 1, &one));
        times->host = times->total += one.total;
    }
    return BENCH_OK;
}

/* The first call follows a wait and finds the caches cold, so the host time is that of the rest. */
static bench_status time_on_gpu(const trial *t, int iterations, batch_times *times) {
    int cold = iterations > 1;
    double start = bench_now();
    BENCH_TRY(make_calls(t, cold));
    BENCH_TRY(time_on_cpu(t, iterations - cold, times));
    times->host *= (double)iterations / (iterations - cold);
    BENCH_TRY(bench_cuda_wait(t->job));
    times->total = bench_now() - start;
    return BENCH_OK;
}

static bench_status time_batch(const trial *t, int iterations, batch_times *times) {
    *times = (batch_times){0};
    bench_status status = t->job->stream     ? time_on_gpu(t, iterations, times)
                          : t->method->alone ? time_alone(t, iterations, times)
                                             : time_on_cpu(t, iterations, times);
    if (status == BENCH_OK)
        status = bench_finish(t->job);
    if (t->call_count == 1 && t->calls[0].kind == BENCH_RECV)
        times->host = 0;
    return agree(t, status, times);
}

/* Warms up while it finds how many calls fill a batch. A count must fill one twice running, since
 * a first contact or a preemption makes any count look long. */
static bench_status calibrate(const trial *t, int *iterations) {
    int batches = t->method->batches ? t->method->batches : USUAL_BATCHES;
    double wanted = t->method->seconds / batches;
    int most = t->job->stream ? LONGEST_GPU_BURST : MOST_ITERATIONS;
    int count = 1;
    for (int filled = 0; filled < 2;) {
        batch_times times;
        BENCH_TRY(time_batch(t, count, &times));
        if (times.total >= wanted / 2 || count == most) {
            filled++;
        } else {
            filled = 0;
            count = (int)fmin(count * fmin(wanted / times.total, 16), most);
        }
    }
    *iterations = count;
    return BENCH_OK;
}

static bench_status warm_up(const trial *t, int *iterations) {
    batch_times times;
    *iterations = t->method->iterations;
    if (!*iterations && t->job->stream && t->buffers->total_bytes <= SMALL_BYTES)
        *iterations = SMALL_GPU_BURST;
    return *iterations ? time_batch(t, *iterations, &times) : calibrate(t, iterations);
}

static int compare_times(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double sort_for_median(double *times, int count) {
    qsort(times, count, sizeof *times, compare_times);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
}

static bool has_enough(const bench_method *method, int batches, double spent) {
    if (method->batches)
        return batches == method->batches;
    return batches == USUAL_BATCHES || (batches >= FEWEST_BATCHES && spent >= method->seconds);
}

static bench_status time_batches(const trial *t, bench_result *result) {
    double totals[BENCH_MOST_BATCHES];
    double hosts[BENCH_MOST_BATCHES];
    double calls = result->iterations * (t->what->operation->traits & BENCH_ECHOED ? 2.0 : 1.0);
    double spent = 0;
    int count = 0;
    do {
        batch_times times;
        BENCH_TRY(time_batch(t, result->iterations, &times));
        totals[count] = times.total / calls;
        hosts[count++] = times.host / calls;
        spent += times.total;
    } while (!has_enough(t->method, count, spent));
    result->batches = count;
    result->host = sort_for_median(hosts, count);
    result->median = sort_for_median(totals, count);
    result->fastest = totals[0];
    result->slowest = totals[count - 1];
    return BENCH_OK;
}

static bench_status check_case(bench_job *job, const bench_case *what) {
    if (what->operation->kind == BENCH_SEND && what->peer >= job->size)
        return bench_error(job, BENCH_UNSUPPORTED, "%s needs rank %d, and the last is rank %d",
                           what->operation->name, what->peer, job->size - 1);
    if (what->operation->traits & BENCH_REDUCES && !bench_can_reduce(what->dtype, what->op))
        return bench_error(job, BENCH_UNSUPPORTED, "there is no %s of %s", muster_op_name(what->op),
                           muster_dtype_name(what->dtype));
    return BENCH_OK;
}

bench_status bench_measure(bench_job *job, bench_buffers *buffers, const bench_case *what,
                           const bench_method *method, bench_result *result) {
    BENCH_TRY(check_case(job, what));
    trial t = {.job = job, .buffers = buffers, .what = what, .method = method};
    batch_times untimed = {0};
    BENCH_TRY(agree(&t, bench_buffers_prepare(buffers, job, what), &untimed));
    plan_calls(&t);
    *result = (bench_result){.bytes = buffers->total_bytes};
    BENCH_TRY(warm_up(&t, &result->iterations));
    /* What the warm-up left must not pass for the work of the timed calls. */
    BENCH_TRY(agree(&t, bench_buffers_spoil(buffers, job), &untimed));
    BENCH_TRY(time_batches(&t, result));
    return agree(&t, bench_buffers_verify(buffers, job, what), &untimed);
}
