/* Measurements that are not a loop of calls. Each rank prints what happens to it as lines of JSON,
 * stamped with the machine's monotonic clock, and compare.py does the arithmetic. */
#include "peer.h"

#include "bench/cuda.h"
#include "bench/suite.h"
#include "commands.h"
#include "common/text.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WARM_UP_CALLS = 10, VICTIM_PAUSE_MS = 100, EXCHANGED_BYTES = 1 << 20 };

/* In one write, since MPICH turns the buffer off and the ranks share the output. */
static void print_event(const bench_job *job, const char *event, double value) {
    char *text = NULL;
    size_t length = 0;
    FILE *line = open_memstream(&text, &length);
    if (!line)
        abort();
    fprintf(line, "{\"event\": \"%s\", \"rank\": %d, \"value\": %.9f, \"text\": ", event, job->rank,
            value);
    cli_print_quoted(line, job->error);
    fprintf(line, "}\n");
    fclose(line);
    fwrite(text, 1, length, stdout);
    fflush(stdout);
    free(text);
}

static void sleep_ms(long ms) {
    struct timespec left = {ms / 1000, ms % 1000 * 1000000};
    while (nanosleep(&left, &left))
        continue;
}

/* One small all-reduce, verified. */
static bench_status reduce(bench_job *job) {
    double size = job->rank + 1;
    BENCH_TRY(bench_maximum(job, &size, 1));
    if (size != job->size)
        return bench_error(job, BENCH_WRONG, "an all-reduce gave %g, not %d", size, job->size);
    return BENCH_OK;
}

static bench_status open_warm(bench_job *job) {
    BENCH_TRY(job->library->open(job));
    for (int i = 0; i < WARM_UP_CALLS; i++)
        BENCH_TRY(reduce(job));
    return BENCH_OK;
}

static bench_status start(bench_job *job, long unused) {
    (void)unused;
    double began = bench_now();
    BENCH_TRY(job->library->open(job));
    BENCH_TRY(reduce(job));
    double reduced = bench_now();
    /* Ranks may share cores, so none prints or exits before all have read the clock. */
    BENCH_TRY(reduce(job));
    print_event(job, "began", began);
    print_event(job, "reduced", reduced);
    return BENCH_OK;
}

/* The last rank signals itself once the others have had time to fall asleep in an all-reduce. */
static bench_status fault(bench_job *job, long signal_number) {
    job->will_recover = true;
    BENCH_TRY(open_warm(job));
    if (job->rank == job->size - 1) {
        sleep_ms(VICTIM_PAUSE_MS);
        print_event(job, "fault", bench_now());
        raise((int)signal_number);
        return BENCH_OK;
    }
    bench_status status = reduce(job);
    print_event(job, status == BENCH_FAILED ? "error" : "missed", bench_now());
    if (!job->library->recover)
        return BENCH_FAILED;
    BENCH_TRY(job->library->recover(job));
    BENCH_TRY(reduce(job));
    print_event(job, "recovered", bench_now());
    return BENCH_OK;
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

/* The share of a core that each rank's process uses while the last rank keeps it waiting. */
static bench_status idle(bench_job *job, long ms) {
    BENCH_TRY(open_warm(job));
    double began = bench_now();
    double used = cpu_seconds();
    if (job->rank == job->size - 1)
        sleep_ms(ms);
    BENCH_TRY(reduce(job));
    print_event(job, "cpu_share", (cpu_seconds() - used) / (bench_now() - began));
    return BENCH_OK;
}

static bench_status meet(bench_job *job, bench_job *meeting) {
    return peer_pass_on(job, meeting,
                        bench_muster.call(meeting, &(bench_call){.kind = BENCH_BARRIER}));
}

/* The barriers go over the CPU, and keep every rank still while the device is read. */
static bench_status read_memory(bench_job *job, bench_job *meeting, const char *event) {
    size_t bytes = 0;
    BENCH_TRY(meet(job, meeting));
    if (job->rank == 0) {
        BENCH_TRY(bench_cuda_used_bytes(job, &bytes));
        print_event(job, event, (double)bytes);
    }
    return meet(job, meeting);
}

static bench_status transfer(bench_job *job, int from, int to) {
    bench_call call = {.kind = job->rank == from ? BENCH_SEND : BENCH_RECV, .count = 1};
    call.in = call.out = job->scratch;
    call.peer = job->rank == from ? to : from;
    if (job->rank == from || job->rank == to)
        BENCH_TRY(job->library->call(job, &call));
    return bench_finish(job);
}

static bench_status use_groups(bench_job *job, bench_job *second, bench_job *meeting) {
    BENCH_TRY(peer_open_gpu(job));
    bench_cuda_close(job);
    BENCH_TRY(read_memory(job, meeting, "context"));
    BENCH_TRY(open_warm(job));
    BENCH_TRY(read_memory(job, meeting, "first group"));
    BENCH_TRY(transfer(job, 0, 1));
    BENCH_TRY(read_memory(job, meeting, "first send"));
    BENCH_TRY(transfer(job, 1, 0));
    BENCH_TRY(read_memory(job, meeting, "first send back"));
    if (open_warm(second) != BENCH_OK)
        return bench_error(job, BENCH_FAILED, "%s", second->error);
    return read_memory(job, meeting, "second group");
}

/* The bytes in use on rank 0's GPU after each step in a group's life. */
static bench_status memory(bench_job *job, long unused) {
    (void)unused;
    bench_job meeting;
    bench_job second = *job;
    second.name = "second";
    job->name = "meeting";
    bench_status status = peer_meet(job, &meeting);
    job->name = "first";
    if (status == BENCH_OK)
        status = use_groups(job, &second, &meeting);
    bench_close(&second, status != BENCH_OK);
    bench_close(&meeting, false);
    return status;
}

/* Until the last rank is through. */
static bench_status print_time(bench_job *job, bench_job *meeting, const char *event,
                               double began) {
    BENCH_TRY(meet(job, meeting));
    if (job->rank == 0)
        print_event(job, event, bench_now() - began);
    return BENCH_OK;
}

static bench_status exchange(bench_job *job, bench_job *meeting, bench_call *call,
                             const char *event) {
    for (int peer = 0; peer < job->size; peer++) {
        int number = job->rank * job->size + peer;
        BENCH_TRY(
            bench_cuda_upload(job, (char *)call->in + peer * call->count, &number, sizeof number));
    }
    BENCH_TRY(meet(job, meeting));
    double began = bench_now();
    BENCH_TRY(job->library->call(job, call));
    BENCH_TRY(bench_finish(job));
    BENCH_TRY(print_time(job, meeting, event, began));
    for (int peer = 0; peer < job->size; peer++) {
        int number = -1;
        char *block = (char *)call->out + peer * call->count;
        BENCH_TRY(bench_cuda_download(job, &number, block, sizeof number));
        if (number != peer * job->size + job->rank)
            return bench_error(job, BENCH_WRONG, "the block from rank %d is wrong", peer);
    }
    return BENCH_OK;
}

static bench_status open_and_exchange(bench_job *job, bench_job *meeting, bench_call *call) {
    BENCH_TRY(peer_open_gpu(job));
    BENCH_TRY(bench_cuda_alloc(job, 2 * (size_t)job->size * EXCHANGED_BYTES, &call->in));
    call->out = (char *)call->in + (size_t)job->size * EXCHANGED_BYTES;
    bench_cuda_close(job);
    BENCH_TRY(read_memory(job, meeting, "bytes before"));
    double began = bench_now();
    BENCH_TRY(job->library->open(job));
    BENCH_TRY(print_time(job, meeting, "forming", began));
    call->count = sizeof(double);
    BENCH_TRY(exchange(job, meeting, call, "first exchange"));
    call->count = EXCHANGED_BYTES;
    BENCH_TRY(exchange(job, meeting, call, "next exchange"));
    return read_memory(job, meeting, "bytes after");
}

/* What it costs for each rank to exchange data with all, as experts do. */
static bench_status many_peers(bench_job *job, long unused) {
    (void)unused;
    bench_job meeting;
    bench_call call = {.kind = BENCH_EXCHANGE, .dtype = MUSTER_U8};
    job->name = "meeting";
    bench_status status = peer_meet(job, &meeting);
    job->name = "peers";
    if (status == BENCH_OK)
        status = open_and_exchange(job, &meeting, &call);
    if (status == BENCH_OK)
        bench_cuda_free(call.in);
    bench_close(&meeting, status != BENCH_OK);
    return status;
}

static const struct {
    const char *name;
    bench_status (*play)(bench_job *job, long argument);
} scenarios[] = {
    {"start", start}, {"fault", fault}, {"idle", idle}, {"memory", memory}, {"peers", many_peers}};

int peer_scenario(const bench_library *library, const char *program, int argc, char **argv) {
    for (size_t i = 0; argc >= 2 && i < sizeof scenarios / sizeof scenarios[0]; i++) {
        if (strcmp(argv[0], scenarios[i].name) != 0)
            continue;
        bench_job job = {.library = library, .device = argv[1]};
        long argument = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
        return bench_conclude(&job, scenarios[i].play(&job, argument), program);
    }
    fprintf(stderr,
            "usage: %s scenario start DEVICE | fault DEVICE SIGNAL_NUMBER | idle DEVICE MS | "
            "memory cuda | peers cuda\n",
            program);
    return CLI_EXIT_USAGE;
}
