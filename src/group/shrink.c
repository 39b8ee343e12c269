/* Going on without the ranks that were lost. */
#include "base/clock.h"
#include "base/log.h"
#include "group/group.h"
#include "group/mixed.h"

int muster_group_lost(muster_group *group, int *ranks, int capacity) {
    int lost = 0;
    if (mu_group_check(group) != MUSTER_OK)
        return -1;
    MU_GROUP_KEEP(group);
    for (int rank = 0; rank < group->ledger.size; rank++) {
        if (!mu_health_is_gone(group->health, rank))
            continue;
        if (ranks && lost < capacity)
            ranks[lost] = rank;
        lost++;
    }
    return lost;
}

static muster_status shrink(muster_group *group, int min_size, mu_roster *roster,
                            muster_group **child) {
    int64_t called_ns = mu_now();
    int count = 0;
    muster_group_ready(group, MUSTER_FOREVER);
    MU_TRY(mu_roster_reserve(roster, group->ledger.size));
    MU_TRY(mu_health_shrink(group->health, min_size, called_ns, &roster->endpoint,
                            roster->parent_ranks, &count));
    mu_roster_fill(roster, group, count);
    return mu_group_start_child(&group->traits, group->rendezvous, roster, child);
}

muster_status muster_group_shrink(muster_group *group, int min_size, muster_group **survivors) {
    mu_roster roster = {0};
    if (!survivors)
        return mu_error(MUSTER_ERR_INVALID, "the place for the survivors is NULL");
    *survivors = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "shrink"));
    if (min_size < 0 || min_size > group->ledger.size)
        return mu_error(MUSTER_ERR_INVALID, "min_size %d cannot be met by a group of %d", min_size,
                        group->ledger.size);
    int rank = mu_ledger_own_job_rank(&group->ledger);
    mu_log(MUSTER_LOG_DEBUG, "rank %d: shrink on group %s: called, min_size %d", rank,
           group->ledger.label, min_size);
    muster_status status = shrink(group, min_size, &roster, survivors);
    mu_roster_free(&roster);
    mu_ledger_await_buffers(&group->ledger);
    if (status == MUSTER_OK) {
        group->is_recovering = true;
        mu_log(MUSTER_LOG_DEBUG, "rank %d: shrink on group %s: done, to size %d", rank,
               group->ledger.label, muster_group_size(*survivors));
        return MUSTER_OK;
    }
    mu_error_set("cannot shrink group %s: %s", group->ledger.label, muster_last_error());
    mu_log(MUSTER_LOG_DEBUG, "rank %d: %s", rank, muster_last_error());
    return status;
}
