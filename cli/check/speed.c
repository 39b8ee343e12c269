/* Verified latency and bandwidth, by the measuring core of `muster bench`. */
#include "check/check.h"

#include "bench/measure.h"
#include "bench/sizes.h"

#include <stdio.h>
#include <string.h>

enum { SMALL_BYTES = 8 };

static const bench_method method = {.seconds = 0.05};

/* `peer` is rank 0's partner in a ping-pong, or 0 for an all-reduce of all ranks. */
static bench_status time_path(const check *c, bench_job *job, int peer, const char *transport) {
    bench_case what = {.bytes = SMALL_BYTES, .dtype = MUSTER_F32, .op = MUSTER_SUM, .peer = peer};
    what.operation = bench_find_operation(peer ? "ping_pong" : "all_reduce");
    bench_buffers buffers = {0};
    bench_result small;
    bench_result large;
    bench_status status = bench_measure(job, &buffers, &what, &method, &small);
    what.bytes = c->bytes;
    if (status == BENCH_OK)
        status = bench_measure(job, &buffers, &what, &method, &large);
    /* Freeing device memory would wait for a kernel that waits for this rank. */
    if (status == BENCH_FAILED)
        muster_group_abort(job->state, job->error);
    bench_buffers_free(&buffers);
    BENCH_TRY(status);

    char size[32];
    char path[64] = "all_reduce";
    if (peer)
        snprintf(path, sizeof path, "send to rank %d over %s", peer, transport);
    check_say(c, check_topic(job), "%s: %.2f us at %d B, %.2f GB/s at %s, data verified", path,
              small.median * 1e6, SMALL_BYTES, (double)large.bytes / large.median / 1e9,
              bench_size_text(large.bytes, size, sizeof size));
    return BENCH_OK;
}

/* The last rank that rank 0 reaches that way, or 0. */
static double last_peer(const check *c, const char *transport) {
    int peer = c->host.rank == 0 ? c->host.size - 1 : 0;
    while (peer > 0 && strcmp(muster_group_transport(c->host.state, peer), transport) != 0)
        peer--;
    return peer;
}

bench_status check_host_speed(check *c) {
    double peers[CHECK_HOST_TRANSPORTS];
    for (int i = 0; i < CHECK_HOST_TRANSPORTS; i++)
        peers[i] = last_peer(c, check_host_transports[i]);
    BENCH_TRY(bench_maximum(&c->host, peers, CHECK_HOST_TRANSPORTS));
    for (int i = 0; i < CHECK_HOST_TRANSPORTS; i++) {
        if (peers[i] > 0)
            BENCH_TRY(time_path(c, &c->host, (int)peers[i], check_host_transports[i]));
    }
    return time_path(c, &c->host, 0, NULL);
}

bench_status check_gpu_speed(const check *c, bench_job *job) {
    if (job->size > 1)
        BENCH_TRY(time_path(c, job, job->size - 1, muster_group_device_transport(job->state)));
    return time_path(c, job, 0, NULL);
}
