#include "group/mixed.h"
#include "group/swap.h"

#include <inttypes.h>

static muster_status split(mu_swap *swap, int color, int key, mu_roster *roster,
                           muster_group **child) {
    muster_group *group = swap->group;
    int count = 0;
    mu_traits traits;
    mu_text name = mu_traits_inherit(&traits, group);
    mu_text_add(&name, "split%" PRIu64 ".%d", swap->op.sequence, color);
    MU_TRY(mu_swap_await(swap));
    MU_TRY(mu_roster_reserve(roster, group->ledger.size));
    MU_TRY(mu_health_split(group->health, &swap->op, color, key, &roster->endpoint,
                           roster->parent_ranks, &count));
    mu_roster_fill(roster, group, count);
    if (color != MUSTER_NO_COLOR)
        MU_TRY(mu_group_create_child(&traits, group->rendezvous, roster, child));
    muster_status status = MUSTER_OK;
    if (group->gpu)
        status = mu_gpu_split(group->gpu, *child ? (*child)->gpu : NULL, color, roster->rank);
    if (*child && status != MUSTER_OK) {
        mu_group_discard(*child);
        *child = NULL;
    }
    return *child ? mu_group_start(child) : status;
}

muster_status muster_group_split(muster_group *group, int color, int key, muster_group **child) {
    mu_roster roster = {.lineage = MU_PART};
    mu_swap swap;
    if (!child)
        return mu_error(MUSTER_ERR_INVALID, "the place for the child is NULL");
    *child = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "split"));
    if (color < MUSTER_NO_COLOR)
        return mu_error(MUSTER_ERR_INVALID, "color %d is negative, and not MUSTER_NO_COLOR", color);
    mu_swap_begin(&swap, group, (mu_signature){.kind = MU_SPLIT});
    muster_status status = split(&swap, color, key, &roster, child);
    mu_roster_free(&roster);
    return mu_swap_end(&swap, status);
}
