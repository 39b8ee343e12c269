/* Groups made of some of a group's ranks. */
#include "base/hash.h"
#include "group/swap.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct application {
    mu_card card;
    uint64_t list_digest; /* for a subgroup */
    int32_t rank;
    int32_t color;
    int64_t key;
} application;

/* What a rank needs to make a child, for one place to free it. */
typedef struct brood {
    mu_roster roster;
    mu_traits traits;
    application own;
    application *all;
} brood;

static int compare_keys(const void *left, const void *right) {
    const application *a = left;
    const application *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

/* Fills the roster with those of this rank's color, by key. */
static muster_status swap_cards(muster_group *group, brood *young, const int *members, int count,
                                uint64_t mail_key) {
    young->all = calloc(count, sizeof *young->all);
    if (!young->all)
        return mu_out_of_memory();
    MU_TRY(mu_roster_reserve(&young->roster, count));
    if (young->own.color != MUSTER_NO_COLOR)
        MU_TRY(mu_roster_open_door(&young->roster, group));
    young->own.card = young->roster.door.card;
    young->own.rank = group->ledger.rank;
    MU_TRY(mu_health_all_gather(group->health, members, count, mail_key, &young->own,
                                sizeof young->own, young->all));
    qsort(young->all, count, sizeof *young->all, compare_keys);
    for (const application *next = young->all; next < young->all + count; next++) {
        if (next->list_digest != young->own.list_digest)
            return mu_ledger_fail(
                &group->ledger, MUSTER_ERR_MISMATCH,
                "rank %d and rank %d listed a subgroup's ranks in different orders", next->rank,
                young->own.rank);
        if (next->color == young->own.color)
            mu_roster_add(&young->roster, group, next->rank, &next->card);
    }
    return MUSTER_OK;
}

static void free_brood(brood *young) {
    mu_roster_free(&young->roster);
    free(young->all);
}

static mu_text name_child(brood *young, const muster_group *parent) {
    young->traits = parent->traits;
    memset(young->traits.name, 0, sizeof young->traits.name);
    mu_text name = MU_TEXT(young->traits.name);
    mu_text_add(&name, "%.96s/", parent->traits.name);
    return name;
}

static muster_status split(mu_swap *swap, brood *young, muster_group **child) {
    muster_group *group = swap->group;
    int color = young->own.color;
    mu_text name = name_child(young, group);
    mu_text_add(&name, "split%" PRIu64 ".%d", swap->op.sequence, color);
    MU_TRY(swap_cards(group, young, NULL, group->ledger.size, MU_KEY_SPLIT));
    if (color != MUSTER_NO_COLOR)
        MU_TRY(mu_group_create_child(&young->traits, group->rendezvous, &young->roster, child));
    muster_status status = MUSTER_OK;
    if (group->gpu)
        status = mu_gpu_split(group->gpu, *child ? (*child)->gpu : NULL, color, young->roster.rank);
    if (*child && status != MUSTER_OK) {
        mu_group_discard(*child);
        *child = NULL;
    }
    return *child ? mu_group_start(child) : status;
}

muster_status muster_group_split(muster_group *group, int color, int key, muster_group **child) {
    brood young = {.roster = MU_EMPTY_ROSTER, .own = {.color = color, .key = key}};
    mu_swap swap;
    if (!child)
        return mu_error(MUSTER_ERR_INVALID, "split needs a place for the child");
    *child = NULL;
    MU_TRY(mu_group_check(group));
    if (color < MUSTER_NO_COLOR)
        return mu_error(MUSTER_ERR_INVALID, "color %d is negative, and not MUSTER_NO_COLOR", color);
    muster_status status = mu_swap_begin(&swap, group, (mu_signature){.kind = MU_SPLIT});
    if (status == MUSTER_OK)
        status = split(&swap, &young, child);
    free_brood(&young);
    return mu_swap_end(&swap, status);
}

static int compare_ranks(const void *a, const void *b) {
    return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

/* Sorts `sorted`, and sets this rank's key to its place in the list. */
static muster_status read_list(const muster_group *group, const int *ranks, int length, int *sorted,
                               application *own) {
    memcpy(sorted, ranks, length * sizeof *ranks);
    qsort(sorted, length, sizeof *sorted, compare_ranks);
    own->key = -1;
    own->list_digest = mu_hash_bytes(0, ranks, length * sizeof *ranks);
    for (int i = 0; i < length; i++) {
        if (sorted[i] < 0 || sorted[i] >= group->ledger.size)
            return mu_error(MUSTER_ERR_INVALID, "there is no rank %d in a group of %d", sorted[i],
                            group->ledger.size);
        if (i > 0 && sorted[i] == sorted[i - 1])
            return mu_error(MUSTER_ERR_INVALID, "rank %d is listed twice", sorted[i]);
        if (ranks[i] == group->ledger.rank)
            own->key = i;
    }
    if (own->key < 0)
        return mu_error(MUSTER_ERR_INVALID, "rank %d is not in the list, and only members call",
                        group->ledger.rank);
    return MUSTER_OK;
}

static muster_status make_subgroup(muster_group *group, brood *young, const int *sorted, int length,
                                   muster_group **child) {
    mu_text name = name_child(young, group);
    mu_text_add(&name, "sub%04x", (unsigned)(young->own.list_digest & 0xffff));
    uint64_t mail_key = mu_hash_bytes(0, sorted, length * sizeof *sorted) | MU_KEY_SUBGROUPS;
    MU_TRY(swap_cards(group, young, sorted, length, mail_key));
    MU_TRY(mu_group_create_child(&young->traits, group->rendezvous, &young->roster, child));
    return mu_group_start(child);
}

muster_status muster_group_subgroup(muster_group *group, const int *ranks, int length,
                                    muster_group **child) {
    brood young = {.roster = MU_EMPTY_ROSTER};
    mu_swap swap;
    if (child)
        *child = NULL;
    MU_TRY(mu_group_check(group));
    if (!child || !ranks || length < 1 || length > group->ledger.size)
        return mu_error(MUSTER_ERR_INVALID,
                        "subgroup needs a list of 1 to %d ranks, and a place for the child",
                        group->ledger.size);
    int *sorted = malloc(length * sizeof *sorted);
    if (!sorted)
        return mu_ledger_fail_here(&group->ledger, mu_out_of_memory());
    muster_status status = read_list(group, ranks, length, sorted, &young.own);
    if (status == MUSTER_OK) {
        status = mu_swap_begin(&swap, group, (mu_signature){.kind = MU_SUBGROUP});
        if (status == MUSTER_OK)
            status = make_subgroup(group, &young, sorted, length, child);
        status = mu_swap_end(&swap, status);
    }
    free_brood(&young);
    free(sorted);
    return status;
}
