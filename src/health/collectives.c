#include "health/collectives.h"

#include "base/error.h"
#include "health/state.h"

#include <stdlib.h>

static bool is_over(const mu_control *control, const void *collective) {
    mu_collective_state state = ((const mu_collective *)collective)->state;
    return state != MU_COLLECTIVE_RUNNING && (state != MU_COLLECTIVE_FAILED || control->failed);
}

muster_status mu_health_run(mu_health *health, mu_collective collective) {
    mu_control *control = mu_health_lock(health);
    if (control) {
        collective.deadline = mu_run_clock_at(&control->node->clock, collective.deadline);
        mu_mailbox_start(control, &collective);
        mu_health_wait(health, is_over, &collective, MU_NEVER);
    }
    mu_plane_unlock();
    if (collective.state == MU_COLLECTIVE_TIMED_OUT)
        return mu_error(MUSTER_ERR_TIMEOUT, "timed out while forming: rank %d waits for rank %d",
                        mu_ledger_own_job_rank(health->ledger),
                        mu_ledger_job_rank(health->ledger, collective.awaited));
    return collective.state == MU_COLLECTIVE_DONE ? MUSTER_OK : mu_bridge_report(health);
}

muster_status mu_health_all_gather(mu_health *health, const int *members, int count, uint64_t key,
                                   const void *item, size_t item_size, void *items) {
    return mu_health_run(health, (mu_collective){.members = members,
                                                 .count = count,
                                                 .key = key,
                                                 .item = item,
                                                 .item_size = item_size,
                                                 .items = items,
                                                 .deadline = MU_NEVER});
}

muster_status mu_health_vote(mu_health *health, uint64_t key, bool answer, mu_votes *votes) {
    int size = health->ledger->size;
    char own = (char)answer;
    char *all = malloc(size);
    *votes = (mu_votes){-1, -1};
    if (!all)
        return mu_out_of_memory();
    muster_status status = mu_health_all_gather(health, NULL, size, key, &own, 1, all);
    for (int rank = size - 1; rank >= 0 && status == MUSTER_OK; rank--)
        *(all[rank] ? &votes->first_yes : &votes->first_no) = rank;
    free(all);
    return status;
}

muster_status mu_health_broadcast(mu_health *health, const int *members, int count, uint64_t key,
                                  void *data, size_t length) {
    return mu_health_run(health, (mu_collective){.is_broadcast = true,
                                                 .members = members,
                                                 .count = count,
                                                 .key = key,
                                                 .item_size = length,
                                                 .items = data,
                                                 .deadline = MU_NEVER});
}
