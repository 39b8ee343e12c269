/* Taking in new ranks: the group's side, and then the joiner's. */
#include "base/clock.h"
#include "group/mixed.h"
#include "group/options.h"
#include "group/swap.h"

#include <stdlib.h>

enum { MOST_RANKS = 1 << 16 }; /* whose cards fit one value of the store */

/* What rank 0 answers a joiner. The cards of all ranks follow. */
typedef struct welcome {
    int32_t rank;
    int32_t size;
    int64_t old_size;
    mu_card cards[];
} welcome;

static size_t welcome_bytes(int size) {
    return sizeof(welcome) + size * sizeof(mu_card);
}

static muster_status take_live_applicant(mu_rendezvous *rendezvous, mu_patience patience,
                                         mu_card *card, int64_t *ticket) {
    do {
        MU_TRY(mu_rendezvous_take_application(rendezvous, patience, card, sizeof *card, ticket));
    } while (!mu_card_is_open(card));
    return MUSTER_OK;
}

static muster_status admit(mu_swap *swap, welcome *answer, int64_t *tickets) {
    muster_group *group = swap->group;
    /* A little early, so that the error is this one and not the watchdog's vaguer one. */
    mu_patience patience = {.deadline = swap->op.posted_ns + swap->op.timeout_ns -
                                        MU_MIN(swap->op.timeout_ns / 8, MU_SECOND),
                            .cancel_fd = mu_health_failure_fd(group->health)};
    for (int rank = group->ledger.size; rank < answer->size; rank++) {
        muster_status status =
            take_live_applicant(group->rendezvous, patience, &answer->cards[rank], &tickets[rank]);
        if (status != MUSTER_OK)
            return mu_error(status, "no process has joined as rank %d: %s", rank,
                            muster_last_error());
    }
    for (answer->rank = group->ledger.size; answer->rank < answer->size; answer->rank++)
        MU_TRY(mu_rendezvous_answer(group->rendezvous, tickets[answer->rank], answer,
                                    welcome_bytes(answer->size), patience));
    return MUSTER_OK;
}

static muster_status admit_as_rank_0(mu_swap *swap, welcome *answer) {
    int64_t *tickets = calloc(answer->size, sizeof *tickets);
    muster_status status = tickets ? admit(swap, answer, tickets) : mu_out_of_memory();
    mu_rendezvous_leave(swap->group->rendezvous);
    free(tickets);
    return status;
}

static muster_status fill_roster(mu_roster *roster, const muster_group *parent,
                                 const welcome *answer) {
    MU_TRY(mu_roster_reserve(roster, answer->size));
    for (int rank = 0; rank < answer->size; rank++)
        mu_roster_add(roster, parent, rank < answer->old_size ? rank : -1, &answer->cards[rank]);
    return MUSTER_OK;
}

static muster_status grow(mu_swap *swap, welcome *answer, mu_roster *roster, muster_group **child) {
    muster_group *group = swap->group;
    int old_size = group->ledger.size;
    MU_TRY(mu_roster_open_door(roster, group));
    MU_TRY(mu_health_all_gather(group->health, NULL, old_size, MU_KEY_GROW, &roster->door.card,
                                sizeof(mu_card), answer->cards));
    if (group->ledger.rank == 0 && answer->size > old_size)
        MU_TRY(admit_as_rank_0(swap, answer));
    MU_TRY(mu_health_broadcast(group->health, NULL, old_size, MU_KEY_GROW, answer->cards + old_size,
                               (answer->size - old_size) * sizeof(mu_card)));
    MU_TRY(fill_roster(roster, group, answer));
    return mu_group_start_child(&group->traits, group->rendezvous, roster, child);
}

muster_status muster_group_grow(muster_group *group, int new_size, muster_group **grown) {
    mu_roster roster = MU_EMPTY_ROSTER;
    mu_swap swap;
    if (!grown)
        return mu_error(MUSTER_ERR_INVALID, "the place for the grown group is NULL");
    *grown = NULL;
    MU_GROUP_GUARD(group);
    MU_TRY(mu_mixed_refuse(group, "grow"));
    if (new_size < group->ledger.size || new_size > MOST_RANKS)
        return mu_error(MUSTER_ERR_INVALID, "new_size must be from %d to %d, not %d",
                        group->ledger.size, MOST_RANKS, new_size);
    welcome *answer = calloc(1, welcome_bytes(new_size));
    if (!answer)
        return mu_ledger_fail_here(&group->ledger, mu_out_of_memory());
    answer->size = new_size;
    answer->old_size = group->ledger.size;
    mu_swap_begin(&swap, group, (mu_signature){.kind = MU_GROW, .count = new_size});
    muster_status status = mu_swap_await(&swap);
    if (status == MUSTER_OK)
        status = grow(&swap, answer, &roster, grown);
    mu_roster_free(&roster);
    free(answer);
    return mu_swap_end(&swap, status);
}

static muster_status read_welcome(const welcome *answer, size_t bytes, mu_roster *roster) {
    if (bytes < sizeof *answer || answer->size > MOST_RANKS || answer->rank < 0 ||
        answer->rank >= answer->size || bytes != welcome_bytes(answer->size))
        return mu_error(MUSTER_ERR_RENDEZVOUS, "the group's answer in the store is malformed");
    roster->rank = answer->rank;
    return fill_roster(roster, NULL, answer);
}

static muster_status apply(const mu_traits *traits, mu_rendezvous *rendezvous, mu_roster *roster) {
    mu_patience patience = {.deadline = mu_now() + traits->timeout_ns, .cancel_fd = -1};
    mu_address address;
    void *answer = NULL;
    size_t bytes = 0;
    MU_TRY(mu_rendezvous_reach(rendezvous, patience, &address));
    MU_TRY(mu_door_open(&roster->door, address, &traits->settings));
    MU_TRY(mu_rendezvous_apply(rendezvous, &roster->door.card, sizeof(mu_card), patience, &answer,
                               &bytes));
    muster_status status = read_welcome(answer, bytes, roster);
    free(answer);
    return status;
}

muster_status muster_group_join(const muster_options *options, muster_group **group) {
    mu_roster roster = MU_EMPTY_ROSTER;
    mu_origin origin;
    MU_TRY(mu_options_read(options, true, group, &origin));
    muster_status status = apply(&origin.traits, origin.rendezvous, &roster);
    mu_rendezvous_leave(origin.rendezvous);
    if (status == MUSTER_OK)
        status = mu_group_start_child(&origin.traits, origin.rendezvous, &roster, group);
    mu_roster_free(&roster);
    mu_rendezvous_release(origin.rendezvous);
    return status;
}
