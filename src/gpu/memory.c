/* The caller's device memory: registering it, and reading it for the NaN check. */
#include "gpu/lane.h"
#include "gpu/registrations.h"
#include "gpu/worker.h"

/* Forming, and whatever keeps the lane busy, have deadlines that fail the group. */
static muster_status claim_collective_lane(mu_gpu *gpu, mu_lane **lane) {
    MU_TRY(mu_lane_get(gpu, MU_LANE_COLLECTIVE, 0, lane));
    for (;; mu_sleep_until(mu_now() + 200 * MU_US)) {
        mu_ledger_lock(gpu->ledger);
        bool stopping = gpu->stopping;
        bool claimed = !stopping && (*lane)->state == MU_LANE_READY && !(*lane)->busy;
        (*lane)->busy |= claimed;
        mu_ledger_unlock(gpu->ledger);
        if (claimed || stopping)
            return claimed ? MUSTER_OK : mu_gpu_refuse_stopped(gpu);
    }
}

static muster_status change_registration(mu_gpu *gpu, bool adds, void *data, size_t bytes) {
    mu_lane *lane = NULL;
    bool pushed = false;
    MU_TRY(claim_collective_lane(gpu, &lane));
    muster_status status = mu_cuda_enter(&gpu->cuda, &pushed);
    if (status == MUSTER_OK)
        status =
            adds ? mu_registrations_add(lane, data, bytes) : mu_registrations_remove(lane, data);
    mu_cuda_leave(&gpu->cuda, pushed);
    mu_ledger_lock(gpu->ledger);
    mu_lane_leave(lane);
    mu_ledger_unlock(gpu->ledger);
    if (status == MUSTER_OK || status == MUSTER_ERR_INVALID)
        return status;
    return mu_ledger_fail_here(gpu->ledger, status);
}

muster_status mu_gpu_register(mu_gpu *gpu, void *data, size_t bytes) {
    return change_registration(gpu, true, data, bytes);
}

muster_status mu_gpu_deregister(mu_gpu *gpu, void *data) {
    return change_registration(gpu, false, data, 0);
}

static muster_status read_back(const mu_cuda *cuda, mu_stream *stream, const void *data, void *copy,
                               size_t bytes) {
    mu_capture capture;
    MU_TRY(mu_cuda_get_capture(cuda, stream, &capture));
    if (capture.graph)
        return mu_error(MUSTER_ERR_UNSUPPORTED, "a stream that is being captured cannot be read");
    if (bytes > 0)
        MU_TRY(mu_cuda_check_memory(cuda, data, true));
    MU_TRY(mu_cuda_copy(cuda, copy, data, bytes, stream));
    return MU_CUDA(cuda, cuStreamSynchronize, stream);
}

muster_status mu_gpu_read(mu_gpu *gpu, void *stream, const void *data, void *copy, size_t bytes) {
    bool pushed = false;
    MU_TRY(mu_gpu_need_context(gpu));
    MU_TRY(mu_cuda_enter(&gpu->cuda, &pushed));
    int mode = mu_cuda_relax(&gpu->cuda);
    muster_status status = read_back(&gpu->cuda, stream, data, copy, bytes);
    mu_cuda_restore_mode(&gpu->cuda, mode);
    mu_cuda_leave(&gpu->cuda, pushed);
    return status;
}
