/* Going on without the ranks that were lost. */
#include "base/clock.h"
#include "group/group.h"
#include "group/mixed.h"

#include <stdlib.h>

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

static bool is_left_out(int parent_rank, const void *arg) {
    const mu_roster *roster = arg;
    return !bsearch(&parent_rank, roster->parent_ranks, roster->size, sizeof(int),
                    mu_compare_ranks);
}

static muster_status check_survivors(const muster_group *group, const mu_roster *roster,
                                     int min_size) {
    char lost[256];
    mu_text text = MU_TEXT(lost);
    if (roster->rank >= 0 && roster->size >= min_size)
        return MUSTER_OK;
    mu_text_add_ranks(&text, group->ledger.size, is_left_out, roster);
    if (roster->rank < 0)
        return mu_error(MUSTER_ERR_PEER_LOST, "the others go on without %s", lost);
    return mu_error(MUSTER_ERR_PEER_LOST, "without %s, only %d of the %d needed remain", lost,
                    roster->size, min_size);
}

static muster_status shrink(muster_group *group, int min_size, mu_roster *roster,
                            muster_group **child) {
    int64_t deadline = mu_now() + group->ledger.timeout_ns;
    mu_outcome agreed;
    muster_group_ready(group, MUSTER_FOREVER);
    MU_TRY(mu_roster_open_door(roster, group));
    MU_TRY(mu_health_agree(group->health, &roster->door.card, deadline, &agreed));
    muster_status status = mu_roster_reserve(roster, agreed.count);
    for (int i = 0; i < agreed.count && status == MUSTER_OK; i++)
        mu_roster_add(roster, group, (int)agreed.survivors[i].rank, &agreed.survivors[i].card);
    free(agreed.survivors);
    MU_TRY(status);
    MU_TRY(check_survivors(group, roster, min_size));
    if (agreed.backers < min_size)
        return mu_error(MUSTER_ERR_PEER_LOST,
                        "more ranks were lost meanwhile, and only %d of the %d needed remain",
                        agreed.backers, min_size);
    return mu_group_start_child(&group->traits, group->rendezvous, roster, child);
}

muster_status muster_group_shrink(muster_group *group, int min_size, muster_group **survivors) {
    mu_roster roster = MU_EMPTY_ROSTER;
    if (!survivors)
        return mu_error(MUSTER_ERR_INVALID, "the place for the survivors is NULL");
    *survivors = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "shrink"));
    if (min_size < 0 || min_size > group->ledger.size)
        return mu_error(MUSTER_ERR_INVALID, "min_size %d cannot be met by a group of %d", min_size,
                        group->ledger.size);
    muster_status status = shrink(group, min_size, &roster, survivors);
    mu_roster_free(&roster);
    mu_ledger_await_buffers(&group->ledger);
    if (status != MUSTER_OK)
        mu_error_set("cannot shrink group %s: %s", group->ledger.label, muster_last_error());
    return status;
}
