#include "base/clock.h"
#include "base/error.h"
#include "health/state.h"

#include <stdlib.h>

/* The head of all four notes. A JOIN goes on with a card, PROPOSE and COMMIT with the survivors. */
typedef struct motion {
    uint64_t round;
    union {
        uint64_t ballot;
        uint64_t backers; /* in a COMMIT */
    };
    int64_t patience_ns;
} motion;

static void start_round(mu_agreement *agreement, int size) {
    agreement->called = false;
    agreement->joined_with = -1;
    agreement->accepted.length = 0;
    agreement->accepted_from_another = false;
    agreement->cutoff_ns = 0;
    agreement->gone_at_ballot = -1;
    if (agreement->voters)
        memset(agreement->voters, 0, size * sizeof *agreement->voters);
}

void mu_agreement_init(mu_agreement *agreement) {
    agreement->lock.level = MU_LOCK_SERVICE; /* held while the group is failed */
    start_round(agreement, 0);
}

void mu_agreement_free(mu_agreement *agreement) {
    mu_buffer_free(&agreement->accepted);
    mu_buffer_free(&agreement->committed);
    free(agreement->voters);
}

static int find_coordinator(const mu_health *health) {
    int rank = 0;
    while (rank < health->ledger->rank && mu_health_is_gone(health, rank))
        rank++;
    return rank;
}

static bool replace(mu_buffer *buffer, const void *data, size_t length) {
    buffer->length = 0;
    mu_buffer_append(buffer, data, length);
    return !buffer->failed;
}

static void count_join(mu_health *health, int rank, const mu_card *card, int64_t patience_ns) {
    mu_agreement *agreement = &health->agreement;
    int64_t cutoff = mu_now() + MU_MIN(MU_MAX(patience_ns, 0), MU_NEVER / 2);
    if (!agreement->voters)
        agreement->voters = calloc(health->ledger->size, sizeof *agreement->voters);
    if (!agreement->voters) {
        agreement->accepted.failed = true;
        return;
    }
    agreement->voters[rank] = (mu_voter){.card = *card, .joined = true};
    if (agreement->cutoff_ns == 0 || cutoff < agreement->cutoff_ns)
        agreement->cutoff_ns = cutoff;
}

/* The commit leaves before the caller wakes, since the caller may close the group at once. */
static void commit(mu_health *health, const void *survivors, size_t length, uint64_t backers) {
    mu_agreement *agreement = &health->agreement;
    motion head = {.round = agreement->round++, .backers = backers};
    agreement->backers = (int)backers;
    mu_links_announce(&health->links, MU_NOTE_WITH(MU_NOTE_COMMIT, &head, survivors, length));
    mu_links_flush(&health->links);
    replace(&agreement->committed, survivors, length);
    start_round(agreement, health->ledger->size);
    mu_bell_ring(&agreement->bell);
}

static bool is_list_of_survivors(const mu_health *health, const mu_note *note) {
    int64_t previous = -1;
    mu_survivor next;
    for (mu_note rest = *note; rest.rest_length > 0; previous = next.rank) {
        if (!mu_note_take(&rest, &next, sizeof next) || next.rank <= previous ||
            next.rank >= health->ledger->size)
            return false;
    }
    return previous >= 0;
}

static bool handle(mu_health *health, int peer, const motion *head, mu_note *note) {
    mu_agreement *agreement = &health->agreement;
    mu_card card;
    if (note->type == MU_NOTE_JOIN) {
        if (!mu_note_take(note, &card, sizeof card))
            return false;
        count_join(health, peer, &card, head->patience_ns);
    } else if (note->type == MU_NOTE_ACCEPT) {
        if (agreement->voters)
            agreement->voters[peer].accepted_ballot = head->ballot;
    } else if (!is_list_of_survivors(health, note)) {
        return false;
    } else if (note->type == MU_NOTE_COMMIT) {
        commit(health, note->rest, note->rest_length, head->backers);
    } else if (peer == find_coordinator(health) &&
               replace(&agreement->accepted, note->rest, note->rest_length)) {
        agreement->accepted_from_another = true;
        mu_links_send(&health->links, peer, MU_NOTE(MU_NOTE_ACCEPT, head));
    }
    return true;
}

bool mu_agreement_receive(mu_health *health, int peer, mu_note *note) {
    motion head;
    if (!mu_note_take(note, &head, sizeof head))
        return false;
    mu_lock_take(&health->agreement.lock);
    bool valid = head.round != health->agreement.round || handle(health, peer, &head, note);
    mu_lock_drop(&health->agreement.lock);
    return valid;
}

static void join(mu_health *health, int coordinator) {
    mu_agreement *agreement = &health->agreement;
    /* The rest is for agreeing, or for the next coordinator if this one is itself left out. */
    int64_t patience_ns = (agreement->deadline - mu_now()) / 4 * 3;
    motion head = {.round = agreement->round, .patience_ns = patience_ns};
    agreement->joined_with = coordinator;
    if (coordinator == health->ledger->rank)
        count_join(health, coordinator, &agreement->card, head.patience_ns);
    else
        mu_links_send(&health->links, coordinator,
                      MU_NOTE_WITH(MU_NOTE_JOIN, &head, &agreement->card, sizeof(mu_card)));
}

/* The highest, so that the coordinator leaves itself out last. -1 if all have joined. */
static int find_absentee(const mu_health *health) {
    int rank = health->ledger->size - 1;
    while (rank >= 0 && (mu_health_is_gone(health, rank) || health->agreement.voters[rank].joined))
        rank--;
    return rank;
}

/* A list of our own that is not committed yet binds nobody, so it can drop those lost since. */
static void propose(mu_health *health) {
    mu_agreement *agreement = &health->agreement;
    mu_buffer *list = &agreement->accepted;
    motion head = {.round = agreement->round, .ballot = ++agreement->ballot};
    agreement->gone_at_ballot = health->members.gone;
    agreement->voters[health->ledger->rank].accepted_ballot = head.ballot;
    if (!agreement->accepted_from_another)
        list->length = 0;
    for (int rank = 0; rank < health->ledger->size && !agreement->accepted_from_another; rank++) {
        mu_survivor survivor = {agreement->voters[rank].card, rank};
        if (!mu_health_is_gone(health, rank))
            mu_buffer_append(list, &survivor, sizeof survivor);
    }
    for (int rank = health->ledger->rank + 1; rank < health->ledger->size && !list->failed;
         rank++) {
        if (!mu_health_is_gone(health, rank))
            mu_links_send(&health->links, rank,
                          MU_NOTE_WITH(MU_NOTE_PROPOSE, &head, list->data, list->length));
    }
}

static bool all_have_accepted(const mu_health *health) {
    const mu_agreement *agreement = &health->agreement;
    for (int rank = 0; rank < health->ledger->size; rank++) {
        if (!mu_health_is_gone(health, rank) &&
            agreement->voters[rank].accepted_ballot != agreement->ballot)
            return false;
    }
    return !agreement->accepted.failed;
}

static void coordinate(mu_health *health) {
    mu_agreement *agreement = &health->agreement;
    int absentee = find_absentee(health);
    for (; absentee >= 0 && mu_now() >= agreement->cutoff_ns; absentee = find_absentee(health))
        mu_members_declare_lost(health, absentee, MU_ABSENT_FROM_SHRINK);
    if (absentee >= 0 || mu_health_is_gone(health, health->ledger->rank))
        return;
    if (agreement->gone_at_ballot != health->members.gone)
        propose(health);
    if (all_have_accepted(health))
        commit(health, agreement->accepted.data, agreement->accepted.length,
               health->ledger->size - health->members.gone);
}

void mu_agreement_step(mu_health *health) {
    mu_agreement *agreement = &health->agreement;
    int rank = health->ledger->rank;
    mu_lock_take(&agreement->lock);
    /* A rank that cannot play its part leaves, so that the others need not wait for it. */
    if (agreement->accepted.failed ||
        (agreement->called && (!health->met || mu_now() >= agreement->deadline)))
        mu_members_say_goodbye(health);
    if (!mu_health_is_gone(health, rank) && (agreement->called || agreement->cutoff_ns)) {
        int coordinator = find_coordinator(health);
        if (agreement->called && agreement->joined_with != coordinator)
            join(health, coordinator);
        if (coordinator == rank && agreement->cutoff_ns && health->met)
            coordinate(health);
    }
    if (mu_health_is_gone(health, rank))
        mu_bell_ring(&agreement->bell);
    mu_lock_drop(&agreement->lock);
}

static muster_status explain_failure(mu_health *health) {
    const mu_ledger *ledger = health->ledger;
    if (health->agreement.accepted.failed || health->agreement.committed.failed)
        return mu_out_of_memory();
    if (health->stopping)
        return mu_error(MUSTER_ERR_ABORTED, "another thread has closed it");
    /* The last cards may have come since the rank left for the lack of them. */
    bool left_early = mu_members_standing(health, ledger->rank) == MU_CLOSED &&
                      mu_now() < health->agreement.deadline;
    if (!health->met || left_early)
        return mu_error(MUSTER_ERR_RENDEZVOUS, "its ranks never all met: %s",
                        mu_ledger_failure(ledger) ? ledger->failure.verdict.text
                                                  : "it is still forming");
    if (mu_now() < health->agreement.deadline)
        return mu_error(MUSTER_ERR_PEER_LOST,
                        "rank %d (this one) was taken for lost, and the others go on without it",
                        ledger->rank);
    return mu_error(MUSTER_ERR_TIMEOUT, "timed out waiting for rank %d to name the survivors",
                    find_coordinator(health));
}

static muster_status await_commit(mu_health *health, int64_t deadline) {
    mu_agreement *agreement = &health->agreement;
    uint64_t round = agreement->round;
    while (agreement->round == round) {
        uint32_t ticket = mu_bell_arm(&agreement->bell);
        if (mu_health_is_gone(health, health->ledger->rank) || mu_now() >= deadline)
            return explain_failure(health);
        mu_lock_drop(&agreement->lock);
        mu_bell_sleep(&agreement->bell, ticket, deadline);
        mu_lock_take(&agreement->lock);
    }
    bool usable = !agreement->committed.failed && !mu_health_is_gone(health, health->ledger->rank);
    return usable ? MUSTER_OK : explain_failure(health);
}

muster_status mu_health_agree(mu_health *health, const mu_card *card, int64_t deadline,
                              mu_outcome *outcome) {
    mu_agreement *agreement = &health->agreement;
    muster_status status = MUSTER_OK;
    mu_lock_take(&agreement->lock);
    if (agreement->called) {
        status = mu_error(MUSTER_ERR_INVALID, "an earlier shrink of it is running, or has failed");
    } else {
        agreement->called = true;
        agreement->card = *card;
        agreement->deadline = deadline;
        mu_links_wake(&health->links);
        status = await_commit(health, deadline);
    }
    if (status == MUSTER_OK) {
        outcome->survivors = (mu_survivor *)(void *)agreement->committed.data;
        outcome->count = (int)(agreement->committed.length / sizeof(mu_survivor));
        outcome->backers = agreement->backers;
        agreement->committed = (mu_buffer){0};
    }
    mu_lock_drop(&agreement->lock);
    return status;
}
