/* A failed group's streams: which of them hold garbage, and letting them go on. */
#include "gpu/release.h"

#include "gpu/hold.h"

/* A graph may be replayed at any time, so it comes before every call. */
#define GRAPH_ORDER 1

uint64_t mu_gpu_next_order(void) {
    return mu_order_next();
}

static bool writes(const mu_op *entry) {
    bool is_source =
        entry->signature.kind == MU_BROADCAST && entry->signature.root == entry->ledger->rank;
    return mu_op_out_bytes(entry) > 0 && !is_source;
}

static bool reads(const mu_op *entry) {
    return mu_op_in_bytes(entry) > 0;
}

static bool graph_has(const mu_graph *graph, bool (*chosen)(const mu_op *entry)) {
    MU_LIST_EACH(node, &graph->tasks) {
        MU_EACH_ENTRY(entry, mu_task_at(node)->op) {
            if (chosen(entry))
                return true;
        }
    }
    return false;
}

static bool any_graph_has(const mu_gpu *gpu, bool (*chosen)(const mu_op *entry)) {
    MU_LIST_EACH(lane_node, &gpu->lanes) {
        MU_LIST_EACH(node, &MU_CONTAINER(lane_node, mu_lane, link)->graphs) {
            const mu_graph *graph = MU_CONTAINER(node, mu_graph, link);
            if (!graph->destroyed && graph_has(graph, chosen))
                return true;
        }
    }
    return false;
}

/* No stream is ordered after an operation that is not submitted: the calls that would do so fail.
 */
void mu_gpu_note_spoilt(mu_gpu *gpu) {
    if (any_graph_has(gpu, writes)) {
        gpu->first_spoilt = GRAPH_ORDER;
        return;
    }
    MU_LIST_EACH(node, &gpu->ledger->pending) {
        const mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        if (mu_op_get_state(op) == MU_SUBMITTED && writes(op)) {
            gpu->first_spoilt = op->device.order;
            return;
        }
    }
}

uint64_t mu_gpu_first_spoilt(const mu_gpu *gpu) {
    return gpu->first_spoilt;
}

/* CUDA could tell whether the work really waits for the failed work. But a call to CUDA may itself
 * wait for the release, behind a copy to pageable memory. */
bool mu_gpu_reads_between(mu_gpu *gpu, uint64_t first, uint64_t last) {
    mu_ledger_lock(gpu->ledger);
    bool found = any_graph_has(gpu, reads);
    MU_LIST_EACH(node, &gpu->ledger->pending) {
        const mu_op *op = MU_CONTAINER(node, mu_op, in_ledger);
        found |= op->device.order >= first && op->device.order < last && reads(op);
    }
    mu_ledger_unlock(gpu->ledger);
    return found && gpu->ledger->size > 1;
}

void mu_gpu_release(mu_gpu *gpu) {
    mu_holds_open_all(gpu);
    gpu->released = true;
    mu_futex_wake(&gpu->released);
    const mu_transport *transport = gpu->transport;
    if (transport->release && mu_ledger_failure(gpu->ledger) != MUSTER_OK)
        transport->release(gpu);
}
