/* From a launch to NCCL's groups, with the copies that they need. */
#include "gpu/calls.h"

/* NCCL's transfers would overwrite blocks that have yet to leave, so an all-to-all in place sends
 * from a copy. Returns its size. */
static size_t staged_bytes(const mu_op *op) {
    return op->signature.kind == MU_ALL_TO_ALL && op->in == op->out ? mu_op_in_bytes(op) : 0;
}

typedef struct submission {
    const mu_launch *launch;
    mu_op *op;
    char *staging;
    const mu_op *alone; /* the one entry to issue; NULL: all that need not go alone */
} submission;

static mu_op *next_in_launch(const mu_op *op, const mu_op *entry) {
    return op->first_child ? entry->next_sibling : entry->device.follower;
}

/* Before 2.28, a kernel can touch an illegal address if its group has both transfers and
 * collectives, or several transfers to oneself among others (NCCL issue 1021). */
static bool goes_alone(const submission *s, const mu_op *entry) {
    return s->launch->comm->nccl->quirks.fragile_groups && entry != s->op &&
           mu_is_made_of_transfers(entry->signature.kind);
}

static muster_status issue_all(const void *arg, mu_nccl_comm *comm) {
    const submission *s = arg;
    size_t staged = 0;
    for (mu_op *entry = mu_first_entry(s->op); entry; entry = next_in_launch(s->op, entry)) {
        size_t bytes = staged_bytes(entry);
        const char *in = bytes ? s->staging + staged : entry->in;
        if (s->alone ? entry == s->alone : !goes_alone(s, entry))
            MU_TRY(mu_calls_issue(s->launch, comm, entry, in));
        staged += bytes;
    }
    return MUSTER_OK;
}

/* Collectives go first, as they do within one of NCCL's kernels. */
static muster_status submit(submission *s) {
    MU_TRY(mu_comm_submit(s->launch->comm, issue_all, s));
    MU_EACH_ENTRY(entry, s->op) {
        s->alone = entry;
        if (goes_alone(s, entry))
            MU_TRY(mu_comm_submit(s->launch->comm, issue_all, s));
    }
    return MUSTER_OK;
}

static muster_status stage_and_submit(submission *s) {
    char *to = s->staging;
    MU_EACH_ENTRY(entry, s->op) {
        MU_TRY(
            mu_cuda_copy(s->launch->cuda, to, entry->in, staged_bytes(entry), s->launch->stream));
        to += staged_bytes(entry);
    }
    return submit(s);
}

/* In a group of one, every collective's output is its input. */
static muster_status copy_locally(const mu_launch *launch, mu_op *op) {
    MU_EACH_ENTRY(entry, op)
        MU_TRY(mu_cuda_copy(launch->cuda, entry->out, entry->in, mu_op_out_bytes(entry),
                            launch->stream));
    return MUSTER_OK;
}

muster_status mu_calls_launch(const mu_launch *launch, mu_op *op) {
    if (op->ledger->size == 1)
        return copy_locally(launch, op);
    submission s = {.launch = launch, .op = op};
    size_t bytes = 0;
    MU_EACH_ENTRY(entry, op)
        bytes += staged_bytes(entry);
    if (bytes == 0)
        return submit(&s);
    MU_TRY(MU_CUDA(launch->cuda, cuMemAllocAsync, (void **)&s.staging, bytes, launch->stream));
    muster_status status = stage_and_submit(&s);
    if (status != MUSTER_OK && launch->leftover) {
        *launch->leftover = s.staging;
        return status;
    }
    int freed = launch->cuda->cuMemFreeAsync(s.staging, launch->stream);
    MU_TRY(status);
    return mu_cuda_check(launch->cuda, "cuMemFreeAsync", freed);
}

static muster_status issue_empty_transfer(const void *arg, mu_nccl_comm *comm) {
    const mu_launch *launch = arg;
    const mu_nccl *nccl = launch->comm->nccl;
    if (launch->other_end == MU_RECEIVER)
        return MU_NCCL(nccl, ncclSend, NULL, 0, MU_NCCL_U8, MU_RECEIVER, comm, launch->stream);
    return MU_NCCL(nccl, ncclRecv, NULL, 0, MU_NCCL_U8, MU_SENDER, comm, launch->stream);
}

muster_status mu_calls_handshake(const mu_launch *launch) {
    return mu_comm_submit(launch->comm, issue_empty_transfer, launch);
}
