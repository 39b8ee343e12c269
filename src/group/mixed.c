#include "group/mixed.h"

#include <stdlib.h>

enum { TORCH_RANKS_PER_ROOT = 128, MOST_RANKS = 1 << 20 };

/* Beyond that size PyTorch makes its communicator from several ids, under other keys. */
static muster_status check_size(int size) {
    const char *given = getenv("TORCH_NCCL_RANKS_PER_ROOT");
    int64_t most = TORCH_RANKS_PER_ROOT;
    if (size < 2)
        return mu_error(MUSTER_ERR_INVALID, "a group of one has no PyTorch ranks to join");
    if ((given && !mu_text_to_integer(given, 1, MOST_RANKS, &most)) || size > most)
        return mu_error(MUSTER_ERR_UNSUPPORTED,
                        "set TORCH_NCCL_RANKS_PER_ROOT to %d, the job's size, on all its ranks",
                        size);
    return MUSTER_OK;
}

muster_status mu_mixed_read_options(const muster_options *options, bool joiner, mu_origin *origin) {
    mu_traits *traits = &origin->traits;
    uint32_t flags = options->flags & MU_MIXED_FLAGS;
    if (!flags)
        return MUSTER_OK;
    if (flags == MU_MIXED_FLAGS)
        return mu_error(MUSTER_ERR_INVALID,
                        "set MUSTER_TORCH_LAZY or MUSTER_TORCH_EAGER, not both");
    if (joiner || !traits->has_gpu)
        return mu_error(MUSTER_ERR_INVALID,
                        "PyTorch's ranks are joined by muster_group_open, on a \"cuda\" device");
    /* A blocking communicator is split from the first, in which PyTorch would not take part. */
    if (traits->settings.nccl_mode == MU_NCCL_BLOCKING)
        return mu_error(MUSTER_ERR_UNSUPPORTED,
                        "a group with PyTorch's ranks cannot have MUSTER_NCCL_MODE=blocking");
    traits->settings.nccl_mode = MU_NCCL_NONBLOCKING;
    traits->peers = flags == MUSTER_TORCH_LAZY ? MU_LAZY_TORCH_PEERS : MU_EAGER_TORCH_PEERS;
    return check_size(origin->place.size);
}

muster_status mu_mixed_form(muster_group *group) {
    mu_ledger *ledger = &group->ledger;
    mu_wait_limit limit = {.deadline = group->opening->posted_ns + group->opening->timeout_ns,
                           .cancel_fd = mu_health_failure_fd(group->health)};
    MU_TRY(mu_gpu_form_mixed(group->gpu, group->rendezvous, limit));
    mu_ledger_lock(ledger);
    if (!mu_ledger_failure(ledger)) {
        ledger->set_up = ledger->formed = true;
        mu_ledger_finish_part(group->opening);
    }
    mu_ledger_unlock(ledger);
    return MUSTER_OK;
}
