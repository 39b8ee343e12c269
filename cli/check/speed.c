/* Verified latency and bandwidth, by the measuring core of `muster bench`. */
#include "check/check.h"

#include "bench/cuda.h"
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
        snprintf(path, sizeof path, "send to rank %d%s", peer, transport);
    check_say(c, job->stream ? "gpu" : "host",
              "%s: %.2f us at %d B, %.2f GB/s at %s, data verified", path, small.median * 1e6,
              SMALL_BYTES, (double)large.bytes / large.median / 1e9,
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
    double peers[] = {last_peer(c, "shm"), last_peer(c, "ucx")};
    BENCH_TRY(bench_maximum(&c->host, peers, 2));
    if (peers[0] > 0)
        BENCH_TRY(time_path(c, &c->host, (int)peers[0], " over shm"));
    if (peers[1] > 0)
        BENCH_TRY(time_path(c, &c->host, (int)peers[1], " over ucx"));
    return time_path(c, &c->host, 0, NULL);
}

static bench_status time_gpus(const check *c, bench_job *job) {
    BENCH_TRY(bench_muster.open(job));
    if (job->size > 1)
        BENCH_TRY(time_path(c, job, job->size - 1, ""));
    return time_path(c, job, 0, NULL);
}

/* Only ranks that this command started are known to see the same devices. */
/* Ranks that are all on one GPU need no help to share it. */
static bool has_too_few_gpus(const check *c) {
    bench_job asker = {0};
    int devices = 0;
    return c->own_ranks && !c->share_gpu && bench_cuda_device_count(&asker, &devices) == BENCH_OK &&
           devices > 1 && devices < c->own_ranks;
}

static bool may_skip_gpus(const check *c, bool any_lacks_gpu) {
    if (c->device)
        return !bench_is_gpu(c->device);
    if (any_lacks_gpu) {
        check_say(c, "gpu", "not tested: %s has no GPU",
                  c->inventory.found[CHECK_CUDA] ? "another rank" : "rank 0");
        return true;
    }
    if (!has_too_few_gpus(c))
        return false;
    check_say(c, "gpu", "not tested: there are fewer GPUs than ranks; lower -n or add --share-gpu");
    return true;
}

bench_status check_gpus(check *c) {
    const check_inventory *own = &c->inventory;
    bool lacks_gpu = !own->found[CHECK_CUDA];
    bool lacks_nccl = !own->found[CHECK_NCCL];
    BENCH_TRY(check_is_anywhere(c, &lacks_gpu));
    if (may_skip_gpus(c, lacks_gpu))
        return BENCH_OK;
    if (!own->found[CHECK_CUDA])
        check_problem(c, "there is no usable GPU",
                      "see that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES hides none");
    else if (!own->found[CHECK_NCCL])
        check_problem(c, "there is a GPU but no usable NCCL",
                      "install NCCL 2.18 or later, or set MUSTER_NCCL_LIBRARY to a libnccl.so.2; "
                      "PyTorch has one in site-packages/nvidia/nccl/lib");
    BENCH_TRY(check_is_anywhere(c, &lacks_nccl));
    if (lacks_gpu || lacks_nccl)
        return BENCH_OK;
    bench_job job = {.library = &bench_muster, .name = "check-gpu", .timeout_ms = c->timeout_ms};
    job.device = c->device ? c->device : "cuda";
    bench_status status = time_gpus(c, &job);
    if (status != BENCH_OK)
        check_failure(c, &job, status);
    bench_close(&job, status == BENCH_FAILED);
    return BENCH_OK;
}
