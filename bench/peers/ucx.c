/* Raw UCX behind the measuring core's table: tagged transfers between two ranks, by busy polling,
 * with no checks and no handling of a peer's death. */
#include "peer.h"

#include <stdio.h>
#include <string.h>
#include <ucp/api/ucp.h>

enum { RANKS = 2, LONGEST_ADDRESS = 16384, TAG = 1 };

static struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
} ucx;

static bench_status check(bench_job *job, ucs_status_t status) {
    if (status == UCS_OK)
        return BENCH_OK;
    return bench_error(job, BENCH_FAILED, "UCX: %s", ucs_status_string(status));
}

static bench_status complete(bench_job *job, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request))
        return check(job, UCS_PTR_STATUS(request));
    ucs_status_t status = UCS_OK;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(ucx.worker);
    ucp_request_free(request);
    return check(job, status);
}

static bench_status copy_address(bench_job *job, char copy[LONGEST_ADDRESS]) {
    ucp_address_t *address = NULL;
    size_t length = 0;
    BENCH_TRY(check(job, ucp_worker_get_address(ucx.worker, &address, &length)));
    if (length <= LONGEST_ADDRESS)
        memcpy(copy, address, length);
    ucp_worker_release_address(ucx.worker, address);
    return check(job, length <= LONGEST_ADDRESS ? UCS_OK : UCS_ERR_BUFFER_TOO_SMALL);
}

static bench_status connect_ranks(bench_job *job, bench_job *meeting) {
    static char addresses[RANKS][LONGEST_ADDRESS];
    BENCH_TRY(peer_meet(job, meeting));
    if (job->size != RANKS || bench_is_gpu(job->device))
        return bench_error(job, BENCH_FAILED, "raw UCX is timed with two ranks on the CPU");
    BENCH_TRY(copy_address(job, addresses[job->rank]));
    for (int root = 0; root < RANKS; root++)
        BENCH_TRY(peer_share(job, meeting, addresses[root], LONGEST_ADDRESS, root));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)addresses[1 - job->rank]};
    return check(job, ucp_ep_create(ucx.worker, &params, &ucx.endpoint));
}

static bench_status open_worker(bench_job *job) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    snprintf(job->version, sizeof job->version, "%s", ucp_get_version_string());
    BENCH_TRY(check(job, ucp_init(&params, NULL, &ucx.context)));
    BENCH_TRY(check(job, ucp_worker_create(ucx.context, &(ucp_worker_params_t){0}, &ucx.worker)));
    bench_job meeting;
    bench_status status = connect_ranks(job, &meeting);
    bench_close(&meeting, false);
    return status;
}

static const ucp_request_param_t defaults;

static bench_status send_bytes(bench_job *job, const void *data, size_t bytes) {
    return complete(job, ucp_tag_send_nbx(ucx.endpoint, data, bytes, TAG, &defaults));
}

static bench_status receive_bytes(bench_job *job, void *data, size_t bytes) {
    return complete(job, ucp_tag_recv_nbx(ucx.worker, data, bytes, TAG, UINT64_MAX, &defaults));
}

static bench_status keep_maxima(bench_job *job, double *values, size_t count) {
    double theirs[BENCH_MOST_MAXIMA];
    BENCH_TRY(send_bytes(job, values, count * sizeof *values));
    BENCH_TRY(receive_bytes(job, theirs, count * sizeof *values));
    for (size_t i = 0; i < count; i++)
        values[i] = theirs[i] > values[i] ? theirs[i] : values[i];
    return BENCH_OK;
}

static bench_status make_call(bench_job *job, const bench_call *call) {
    size_t bytes = call->count * muster_dtype_size(call->dtype);
    if (call->kind == BENCH_SEND)
        return send_bytes(job, call->in, bytes);
    if (call->kind == BENCH_RECV)
        return receive_bytes(job, call->out, bytes);
    if (call->kind == BENCH_BARRIER || peer_is_maximum(call))
        return keep_maxima(job, call->out, call->count);
    return bench_error(job, BENCH_UNSUPPORTED, "UCX has no collectives");
}

static void close_worker(bench_job *job, bool failed) {
    (void)job;
    (void)failed;
    if (ucx.worker)
        ucp_worker_destroy(ucx.worker);
    if (ucx.context)
        ucp_cleanup(ucx.context);
}

int main(int argc, char **argv) {
    static const bench_library library = {
        .name = "ucx",
        .styles = {"plain"},
        .open = open_worker,
        .call = make_call,
        .close = close_worker,
    };
    return peer_main(&library, argc, argv);
}
