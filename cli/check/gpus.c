/* Whether the GPUs are tested, and in what order. */
#include "check/check.h"

#include "bench/cuda.h"

static bench_job describe_job(const check *c, const char *name, const char *gpu_lanes) {
    return (bench_job){.library = &bench_muster,
                       .name = name,
                       .device = c->device ? c->device : "cuda",
                       .gpu_lanes = gpu_lanes,
                       .timeout_ms = c->timeout_ms};
}

static void end_job(check *c, bench_job *job, bench_status status) {
    if (status != BENCH_OK)
        check_failure(c, job, status);
    bench_close(job, status != BENCH_OK);
}

/* On the group's own communicator, since the lanes of pairs differ in width by design. */
static bench_status try_links(check *c) {
    bench_job job = describe_job(c, "check-gpu-links", "group");
    bench_status status = bench_muster.open(&job);
    /* Only now has NCCL added the settings of its files to the environment. */
    check_nccl_settings_are_safe(c);
    if (status == BENCH_OK)
        status = check_pairs(c, &job);
    end_job(c, &job, status);
    return status;
}

/* The exchange comes last, as its lanes keep what they take. */
static bench_status try_uses(check *c, bench_job *job) {
    BENCH_TRY(bench_muster.open(job));
    BENCH_TRY(check_gpu_speed(c, job));
    BENCH_TRY(check_many_groups(c, job));
    BENCH_TRY(check_graph(c, job));
    BENCH_TRY(check_abort(c, job));
    return check_exchange(c, job);
}

static bench_status try_gpus(check *c) {
    bool has_failed = try_links(c) != BENCH_OK;
    BENCH_TRY(check_is_anywhere(c, &has_failed));
    if (!has_failed) {
        bench_job job = describe_job(c, "check-gpu", NULL);
        end_job(c, &job, try_uses(c, &job));
    }
    return BENCH_OK;
}

/* Only ranks that this command started are known to see the same devices. Ranks that are all on one
 * GPU need no help to share it. */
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
    check_dev_shm(c);
    BENCH_TRY(check_nccl_settings_agree(c));
    return try_gpus(c);
}
