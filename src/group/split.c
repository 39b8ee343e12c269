#include "group/mixed.h"
#include "group/swap.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct choice {
    mu_card card;
    int32_t rank;
    int32_t color;
    int64_t key;
} choice;

static int compare_keys(const void *left, const void *right) {
    const choice *a = left;
    const choice *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

/* Fills the roster with those of this rank's color, by key. */
static muster_status swap_cards(muster_group *group, choice own, mu_roster *roster) {
    int size = group->ledger.size;
    MU_TRY(mu_roster_reserve(roster, size));
    if (own.color != MUSTER_NO_COLOR)
        MU_TRY(mu_roster_open_door(roster, group));
    own.card = roster->door.card;
    choice *all = calloc(size, sizeof *all);
    if (!all)
        return mu_out_of_memory();
    muster_status status =
        mu_health_all_gather(group->health, NULL, size, MU_KEY_SPLIT, &own, sizeof own, all);
    qsort(all, size, sizeof *all, compare_keys);
    for (const choice *next = all; next < all + size && status == MUSTER_OK; next++) {
        if (next->color == own.color)
            mu_roster_add(roster, group, next->rank, &next->card);
    }
    free(all);
    return status;
}

static muster_status split(mu_swap *swap, choice own, mu_roster *roster, muster_group **child) {
    muster_group *group = swap->group;
    mu_traits traits;
    mu_text name = mu_traits_inherit(&traits, group);
    mu_text_add(&name, "split%" PRIu64 ".%d", swap->op.sequence, own.color);
    MU_TRY(mu_swap_await(swap));
    MU_TRY(swap_cards(group, own, roster));
    if (own.color != MUSTER_NO_COLOR)
        MU_TRY(mu_group_create_child(&traits, group->rendezvous, roster, child));
    muster_status status = MUSTER_OK;
    if (group->gpu)
        status = mu_gpu_split(group->gpu, *child ? (*child)->gpu : NULL, own.color, roster->rank);
    if (*child && status != MUSTER_OK) {
        mu_group_discard(*child);
        *child = NULL;
    }
    return *child ? mu_group_start(child) : status;
}

muster_status muster_group_split(muster_group *group, int color, int key, muster_group **child) {
    mu_roster roster = MU_EMPTY_ROSTER;
    mu_swap swap;
    if (!child)
        return mu_error(MUSTER_ERR_INVALID, "the place for the child is NULL");
    *child = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "split"));
    if (color < MUSTER_NO_COLOR)
        return mu_error(MUSTER_ERR_INVALID, "color %d is negative, and not MUSTER_NO_COLOR", color);
    mu_swap_begin(&swap, group, (mu_signature){.kind = MU_SPLIT});
    muster_status status = split(
        &swap, (choice){.rank = group->ledger.rank, .color = color, .key = key}, &roster, child);
    mu_roster_free(&roster);
    return mu_swap_end(&swap, status);
}
