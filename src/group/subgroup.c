/* Children that only their members create. The ranks meet in the background, so that ranks
 * may create overlapping subgroups in any order. */
#include "base/hash.h"
#include "group/mixed.h"
#include "group/swap.h"

#include <stdlib.h>

typedef struct gathering {
    mu_swap swap;
    mu_roster roster;
    uint64_t key;
    uint64_t list_digest;
    uint64_t *digests; /* each member's */
    int place;         /* in the list */
    int length;
    int sorted[]; /* the swap goes by the set, so that lists in different orders still meet */
} gathering;

static void free_gathering(gathering *self) {
    mu_roster_free(&self->roster);
    free(self->digests);
    free(self);
}

/* The all-gather also tells that each member's endpoint is open. */
static muster_status compare_lists(gathering *self, muster_group *child) {
    muster_group *parent = self->swap.group;
    mu_roster *roster = &self->roster;
    MU_TRY(mu_swap_await(&self->swap));
    MU_TRY(mu_local_endpoint_open_child(&roster->endpoint, parent->health, MU_SUBGROUP_CHILD,
                                        self->key));
    mu_health_attach(child->health, &roster->endpoint);
    MU_TRY(mu_health_all_gather(parent->health, self->sorted, self->length, self->key,
                                &self->list_digest, sizeof self->list_digest, self->digests));
    for (int i = 0; i < self->length; i++) {
        if (self->digests[i] != self->list_digest)
            return mu_ledger_fail(
                &parent->ledger, MUSTER_ERR_MISMATCH,
                "rank %d and rank %d listed a subgroup's ranks in different orders",
                mu_ledger_job_rank(&parent->ledger, self->sorted[i]),
                mu_ledger_own_job_rank(&parent->ledger));
        roster->peers[i] =
            mu_local_endpoint_sibling(&roster->endpoint, parent->health, child->parent_ranks[i]);
    }
    mu_health_meet(child->health, roster->peers, parent->health);
    return MUSTER_OK;
}

static void meet(muster_group *child, void *arg) {
    gathering *self = arg;
    muster_status status = mu_swap_end(&self->swap, compare_lists(self, child));
    if (status != MUSTER_OK)
        mu_ledger_fail(&child->ledger, status, "%s", muster_last_error());
    free_gathering(self);
}

static muster_status read_list(gathering *self, const muster_group *group, const int *ranks) {
    int *sorted = self->sorted;
    memcpy(sorted, ranks, self->length * sizeof *ranks);
    qsort(sorted, self->length, sizeof *sorted, mu_compare_ranks);
    self->place = -1;
    self->list_digest = mu_hash_bytes(0, ranks, self->length * sizeof *ranks);
    for (int i = 0; i < self->length; i++) {
        if (sorted[i] < 0 || sorted[i] >= group->ledger.size)
            return mu_error(MUSTER_ERR_INVALID, "there is no rank %d in a group of %d", sorted[i],
                            group->ledger.size);
        if (i > 0 && sorted[i] == sorted[i - 1])
            return mu_error(MUSTER_ERR_INVALID, "rank %d is listed twice", sorted[i]);
        if (ranks[i] == group->ledger.rank)
            self->place = i;
    }
    if (self->place < 0)
        return mu_error(MUSTER_ERR_INVALID, "rank %d is not in the list, and only members call",
                        group->ledger.rank);
    return MUSTER_OK;
}

/* Subgroups of the same ranks pair up in the order of the calls, though their threads race. */
static muster_status choose_key(gathering *self, muster_group *group) {
    uint64_t tally[2] = {mu_hash_bytes(0, self->sorted, self->length * sizeof(int)), 0};
    mu_buffer *tallies = &group->subgroups;
    size_t at = 0;
    mu_ledger_lock(&group->ledger);
    while (at < tallies->length && memcmp(tallies->data + at, tally, sizeof *tally) != 0)
        at += sizeof tally;
    if (at == tallies->length)
        mu_buffer_append(tallies, tally, sizeof tally);
    bool counted = !tallies->failed;
    if (counted)
        tally[1] = ((uint64_t *)(void *)(tallies->data + at))[1]++;
    mu_ledger_unlock(&group->ledger);
    self->key = mu_hash_word(tally[0], tally[1]) | MU_KEY_SUBGROUPS;
    return counted ? MUSTER_OK : mu_out_of_memory();
}

static muster_status create_child(gathering *self, muster_group *group, const int *ranks,
                                  muster_group **child) {
    mu_traits traits;
    mu_text name = mu_traits_inherit(&traits, group);
    mu_text_add(&name, "sub%04x", (unsigned)(self->list_digest & 0xffff));
    if (mu_op_is_over(&self->swap.op))
        return mu_group_refuse(group, NULL);
    self->digests = calloc(self->length, sizeof *self->digests);
    if (!self->digests)
        return mu_out_of_memory();
    MU_TRY(mu_roster_reserve(&self->roster, self->length));
    MU_TRY(choose_key(self, group));
    MU_TRY(mu_group_create(&traits, group->rendezvous, self->place, self->length, child));
    (*child)->parent_ranks = memcpy(self->roster.parent_ranks, ranks, self->length * sizeof *ranks);
    self->roster.parent_ranks = NULL;
    MU_TRY(mu_group_inherit(child, group, MU_PART));
    (*child)->meet = meet;
    (*child)->meet_arg = self;
    return mu_group_start(child);
}

muster_status muster_group_subgroup(muster_group *group, const int *ranks, int length,
                                    muster_group **child) {
    if (child)
        *child = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "subgroup"));
    if (!child || !ranks || length < 1 || length > group->ledger.size)
        return mu_error(MUSTER_ERR_INVALID,
                        "subgroup needs a list of 1 to %d ranks, and a place for the child",
                        group->ledger.size);
    gathering *self = calloc(1, sizeof *self + length * sizeof *ranks);
    if (!self)
        return mu_ledger_fail_here(&group->ledger, mu_out_of_memory());
    self->length = length;
    muster_status status = read_list(self, group, ranks);
    if (status == MUSTER_OK) {
        mu_swap_begin(&self->swap, group, (mu_signature){.kind = MU_SUBGROUP});
        status = create_child(self, group, ranks, child);
        if (status == MUSTER_OK)
            return MUSTER_OK; /* the forming thread has taken over */
        status = mu_swap_end(&self->swap, status);
    }
    free_gathering(self);
    return status;
}
