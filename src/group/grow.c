/* Taking in new ranks: the group's side, and then the joiner's. */
#include "base/clock.h"
#include "base/log.h"
#include "group/mixed.h"
#include "group/options.h"
#include "group/swap.h"
#include "health/identity.h"
#include "op/progress.h"

#include <stdlib.h>

/* A store that takes longer counts as gone, when the group does not have to grow. */
#define TIME_FOR_STORE (5 * MU_SECOND)

typedef struct growth {
    mu_swap swap;
    mu_roster roster;
    bool waits; /* until the roster is full */
} growth;

/* What rank 0 answers a joiner. The infos of all ranks follow. */
typedef struct welcome {
    int32_t rank;
    int32_t size;
    int64_t old_size;
    mu_peer_info peers[];
} welcome;

static size_t welcome_bytes(int size) {
    return sizeof(welcome) + size * sizeof(mu_peer_info);
}

static muster_status take_live_applicant(const growth *self, mu_wait_limit limit,
                                         mu_peer_info *info, int64_t *ticket) {
    do {
        MU_TRY(mu_rendezvous_take_application(self->swap.group->rendezvous, limit, self->waits,
                                              info, sizeof *info, ticket));
    } while (!mu_peer_is_listening(info));
    return MUSTER_OK;
}

/* Lowers the answer's size to those that it finds. */
static muster_status admit(const growth *self, welcome *answer, int64_t *tickets) {
    muster_group *group = self->swap.group;
    const mu_op *op = &self->swap.op;
    /* A little early, so that the error is this one and not the watchdog's vaguer one. */
    mu_wait_limit limit = {.deadline = op->posted_ns + op->timeout_ns -
                                       MU_MIN(op->timeout_ns / 8, MU_SECOND),
                           .cancel_fd = mu_health_failure_fd(group->health)};
    if (!self->waits)
        limit = mu_wait_limit_within(limit, MU_MIN(TIME_FOR_STORE, op->timeout_ns / 2));
    for (int rank = group->ledger.size; rank < answer->size; rank++) {
        muster_status status =
            take_live_applicant(self, limit, &answer->peers[rank], &tickets[rank]);
        if (status == MUSTER_PENDING)
            answer->size = rank;
        else if (status != MUSTER_OK)
            return mu_error(status, "no process has joined as rank %d: %s", rank,
                            muster_last_error());
    }
    for (answer->rank = group->ledger.size; answer->rank < answer->size; answer->rank++)
        MU_TRY(mu_rendezvous_answer(group->rendezvous, tickets[answer->rank], answer,
                                    welcome_bytes(answer->size), limit));
    return MUSTER_OK;
}

static muster_status admit_as_rank_0(const growth *self, mu_peer_info *joiners, int *count) {
    muster_group *group = self->swap.group;
    const mu_roster *roster = &self->roster;
    MU_TRY(mu_health_hold_failure_fd(group->health));
    welcome *answer = calloc(1, welcome_bytes(roster->size));
    int64_t *tickets = calloc(roster->size, sizeof *tickets);
    muster_status status = answer && tickets ? MUSTER_OK : mu_out_of_memory();
    if (status == MUSTER_OK) {
        *answer = (welcome){.size = roster->size, .old_size = group->ledger.size};
        memcpy(answer->peers, roster->peers, answer->old_size * sizeof *joiners);
        status = admit(self, answer, tickets);
        *count = status == MUSTER_OK ? answer->size - group->ledger.size : 0;
        memcpy(joiners, answer->peers + answer->old_size, *count * sizeof *joiners);
    }
    mu_rendezvous_leave(group->rendezvous);
    mu_health_release_failure_fd(group->health);
    free(answer);
    free(tickets);
    if (self->waits || (status != MUSTER_ERR_RENDEZVOUS && status != MUSTER_ERR_TIMEOUT))
        return status;
    mu_log(MUSTER_LOG_WARN, "group %s admits nobody: %s", group->ledger.label, muster_last_error());
    return MUSTER_OK;
}

/* Leaves the joiners' places in the roster empty. */
static muster_status begin(muster_group *group, int new_size, mu_roster *roster) {
    mu_progress_await(group->opening, MU_DONE, MU_NEVER);
    MU_TRY(mu_roster_reserve(roster, new_size));
    MU_TRY(mu_health_begin_grow(group->health, &roster->endpoint));
    for (int rank = 0; rank < new_size; rank++)
        roster->parent_ranks[rank] = rank < group->ledger.size ? rank : -1;
    mu_roster_fill(roster, group, new_size);
    return MUSTER_OK;
}

static muster_status take_in(growth *self, muster_group **child) {
    muster_group *group = self->swap.group;
    mu_roster *roster = &self->roster;
    mu_peer_info *joiners = roster->peers + group->ledger.size;
    int count = roster->size - group->ledger.size;
    muster_status status = mu_swap_await(&self->swap);
    if (status == MUSTER_OK && group->ledger.rank == 0 && count > 0)
        status = admit_as_rank_0(self, joiners, &count);
    if (status != MUSTER_OK) {
        mu_health_abandon_grow(group->health);
        return status;
    }
    MU_TRY(mu_health_grow(group->health, &self->swap.op, joiners, &count));
    roster->size = group->ledger.size + count;
    if (count == 0 && !self->waits)
        return MUSTER_OK;
    return mu_group_start_child(&group->traits, group->rendezvous, roster, child);
}

static muster_status grow(muster_group *group, int size, bool waits, muster_group **grown) {
    growth self = {.waits = waits};
    if (!grown)
        return mu_error(MUSTER_ERR_INVALID, "the place for the grown group is NULL");
    *grown = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "grow"));
    if (size < group->ledger.size || size > MU_MOST_GROWN_RANKS)
        return mu_error(MUSTER_ERR_INVALID, "%s must be from %d to %d, not %d",
                        waits ? "new_size" : "most", group->ledger.size, MU_MOST_GROWN_RANKS, size);
    muster_status status = begin(group, size, &self.roster);
    if (status != MUSTER_OK) {
        mu_roster_free(&self.roster);
        return mu_group_return(group, mu_ledger_fail_here(&group->ledger, status));
    }
    mu_swap_begin(&self.swap, group,
                  (mu_signature){.kind = waits ? MU_GROW : MU_ADMIT, .count = size});
    status = take_in(&self, grown);
    mu_roster_free(&self.roster);
    return mu_swap_end(&self.swap, status);
}

muster_status muster_group_grow(muster_group *group, int new_size, muster_group **grown) {
    return grow(group, new_size, true, grown);
}

muster_status muster_group_admit(muster_group *group, int most, muster_group **grown) {
    return grow(group, most, false, grown);
}

static muster_status read_welcome(const welcome *answer, size_t bytes, mu_roster *roster,
                                  int *old_size) {
    if (bytes < sizeof *answer || answer->size > MU_MOST_GROWN_RANKS || answer->old_size < 1 ||
        answer->rank < answer->old_size || answer->rank >= answer->size ||
        bytes != welcome_bytes(answer->size))
        return mu_error(MUSTER_ERR_RENDEZVOUS, "the group's answer in the store is malformed");
    MU_TRY(mu_roster_reserve(roster, answer->size));
    *old_size = (int)answer->old_size;
    roster->rank = answer->rank;
    roster->size = answer->size;
    memcpy(roster->peers, answer->peers, answer->size * sizeof *roster->peers);
    for (int rank = 0; rank < answer->size; rank++)
        roster->parent_ranks[rank] = rank < answer->old_size ? rank : -1;
    return MUSTER_OK;
}

static muster_status apply(const mu_origin *origin, mu_wait_limit limit, mu_roster *roster,
                           int *old_size) {
    mu_address address;
    void *answer = NULL;
    size_t bytes = 0;
    MU_TRY(mu_rendezvous_reach(origin->rendezvous, limit, &address));
    MU_TRY(mu_local_endpoint_open(&roster->endpoint, address, &origin->traits.settings));
    MU_TRY(mu_rendezvous_apply(origin->rendezvous, &roster->endpoint.info, sizeof(mu_peer_info),
                               limit, &answer, &bytes));
    muster_status status = read_welcome(answer, bytes, roster, old_size);
    free(answer);
    return status;
}

/* Leaves `*group` NULL if the grow that took this process came to nothing. */
static muster_status try_to_join(const mu_origin *origin, mu_wait_limit limit,
                                 muster_group **group) {
    mu_roster roster = {0};
    int old_size = 0;
    muster_status status = apply(origin, limit, &roster, &old_size);
    mu_rendezvous_leave(origin->rendezvous);
    if (status == MUSTER_OK)
        status = mu_group_create_child(&origin->traits, origin->rendezvous, &roster, group);
    mu_roster_free(&roster);
    MU_TRY(status);
    int64_t deadline = mu_wait_limit_within(limit, origin->traits.timeout_ns).deadline;
    if (mu_health_await_admission((*group)->health, old_size, deadline)) {
        mu_rendezvous_note_admission(origin->rendezvous);
        return mu_group_start(group);
    }
    status =
        mu_error(MUSTER_ERR_TIMEOUT, "timed out: the group broke while it took this process in");
    mu_group_discard(*group);
    *group = NULL;
    return mu_now() < limit.deadline ? MUSTER_OK : status;
}

muster_status muster_group_join(const muster_options *options, muster_group **group) {
    mu_origin origin;
    MU_TRY(mu_options_read(options, true, group, &origin));
    mu_wait_limit limit = {.deadline = mu_now() + origin.traits.timeout_ns, .cancel_fd = -1};
    if (mu_rendezvous_is_idle_spare())
        limit.deadline = MU_NEVER;
    muster_status status = MUSTER_OK;
    while (status == MUSTER_OK && !*group)
        status = try_to_join(&origin, limit, group);
    mu_rendezvous_release(origin.rendezvous);
    return status;
}
