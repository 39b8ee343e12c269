#include "control/control.h"

#include "base/hash.h"

#include <stdlib.h>

/* However near a deadline is, JOINs that are on their way get this long. */
#define SHORTEST_WAIT (100 * MU_MS)

/* The head of all four notes. A PROPOSE goes on with the value. */
typedef struct motion {
    uint64_t round;
    uint32_t subject;
    union {
        uint32_t votes_no; /* in a JOIN */
        uint32_t ballot;
        uint32_t backers; /* in a COMMIT */
    };
    union {
        int64_t wait_ns; /* in a JOIN */
        uint64_t digest; /* in a COMMIT */
    };
} motion;

void mu_agreement_free(mu_agreement *agreement) {
    mu_buffer_free(&agreement->accepted);
    mu_buffer_free(&agreement->committed);
    free(agreement->voters);
}

void mu_agreement_join(mu_agreement *agreement, bool votes_no, int64_t deadline) {
    agreement->has_joined = true;
    agreement->votes_no = votes_no;
    agreement->deadline = deadline;
    agreement->joined_with = -1;
}

static uint64_t digest_of(const mu_buffer *value) {
    return value->length > 0 ? mu_hash_bytes(0, value->data, value->length) : 0;
}

bool mu_agreement_learn_commit(mu_control *control, mu_agreement *agreement, uint64_t digest,
                               int64_t backers) {
    motion head = {.round = agreement->round,
                   .subject = agreement->subject,
                   .backers = (uint32_t)backers,
                   .digest = digest};
    if (!agreement->has_accepted || digest_of(&agreement->accepted) != digest)
        return false;
    mu_links_announce(control, MU_NOTE(MU_NOTE_COMMIT, &head));
    mu_buffer_free(&agreement->committed);
    free(agreement->voters);
    *agreement = (mu_agreement){.subject = agreement->subject,
                                .round = agreement->round + 1,
                                .committed = agreement->accepted,
                                .committed_digest = digest,
                                .backers = (int)head.backers};
    control->news |= MU_NEWS_FOR_CALLERS;
    control->node->stirred = true;
    return true;
}

static void count_join(mu_control *control, mu_agreement *agreement, int rank, const motion *head) {
    int64_t cutoff =
        mu_control_now(control) + MU_MIN(MU_MAX(head->wait_ns, SHORTEST_WAIT), MU_NEVER / 2);
    if (!agreement->voters) {
        agreement->voters = calloc(control->size, sizeof *agreement->voters);
        agreement->cutoff_ns = cutoff;
    }
    if (!agreement->voters) {
        mu_control_need(control, NULL);
        return;
    }
    mu_voter *voter = &agreement->voters[rank];
    if (voter->joined && head->votes_no && !voter->votes_no)
        agreement->present_at_ballot = 0; /* propose anew */
    voter->joined = true;
    voter->votes_no = head->votes_no;
    agreement->cutoff_ns = MU_MIN(agreement->cutoff_ns, cutoff);
}

static bool is_value(const mu_control *control, mu_note list) {
    int32_t next = 0;
    for (int32_t previous = -1; list.rest_length > 0; previous = next) {
        if (!mu_note_take(&list, &next, sizeof next) || next <= previous || next >= control->size)
            return false;
    }
    return true;
}

static void accept_proposal(mu_control *control, mu_agreement *agreement, int sender,
                            const motion *head, const mu_note *value) {
    agreement->accepted.length = 0;
    mu_buffer_append(&agreement->accepted, value->rest, value->rest_length);
    agreement->has_accepted = agreement->accepted_from_another = !agreement->accepted.failed;
    if (agreement->has_accepted)
        mu_links_send(control, sender, MU_NOTE(MU_NOTE_ACCEPT, head));
    else
        mu_control_need(control, NULL);
}

bool mu_agreement_receive(mu_control *control, int sender, mu_note *note) {
    motion head;
    if (!mu_note_take(note, &head, sizeof head) || head.subject >= MU_SUBJECT_COUNT ||
        !is_value(control, *note))
        return false;
    mu_agreement *agreement =
        head.subject == MU_WHO_IS_GONE ? &control->shrink.agreement : &control->change.agreement;
    if (head.round != agreement->round)
        return true;
    if (note->type == MU_NOTE_JOIN)
        count_join(control, agreement, sender, &head);
    else if (note->type == MU_NOTE_ACCEPT && agreement->voters)
        agreement->voters[sender].accepted_ballot = head.ballot;
    else if (note->type == MU_NOTE_COMMIT)
        mu_agreement_learn_commit(control, agreement, head.digest, head.backers);
    else if (note->type == MU_NOTE_PROPOSE && sender == mu_members_lowest(control))
        accept_proposal(control, agreement, sender, &head, note);
    return true;
}

static void join(mu_control *control, mu_agreement *agreement, int coordinator) {
    /* The last quarter is for agreeing, or for the next coordinator if this one is left out. */
    motion head = {.round = agreement->round,
                   .subject = agreement->subject,
                   .votes_no = agreement->votes_no,
                   .wait_ns = (agreement->deadline - mu_control_now(control)) / 4 * 3};
    agreement->joined_with = coordinator;
    if (coordinator == control->rank)
        count_join(control, agreement, coordinator, &head);
    else
        mu_links_send(control, coordinator, MU_NOTE(MU_NOTE_JOIN, &head));
}

/* ---- The coordinator ---- */

/* The highest, so that the coordinator leaves itself out last. -1 if all have joined. */
static int find_absentee(const mu_control *control, mu_agreement *agreement) {
    for (; agreement->joins_accounted < control->size; agreement->joins_accounted++) {
        int rank = control->size - 1 - agreement->joins_accounted;
        if (!agreement->voters[rank].joined && !mu_members_is_gone(control, rank))
            return rank;
    }
    return -1;
}

static bool all_have_accepted(const mu_control *control, mu_agreement *agreement) {
    for (; agreement->accepts_accounted < control->size; agreement->accepts_accounted++) {
        int rank = control->size - 1 - agreement->accepts_accounted;
        if (agreement->voters[rank].accepted_ballot != agreement->ballot &&
            !mu_members_is_gone(control, rank))
            return false;
    }
    return true;
}

static void choose_value(const mu_control *control, mu_agreement *agreement) {
    mu_buffer *list = &agreement->accepted;
    list->length = 0;
    for (int32_t rank = 0; rank < control->size; rank++) {
        if (agreement->subject == MU_WHO_IS_GONE
                ? mu_members_is_gone(control, rank)
                : agreement->voters[rank].votes_no && list->length == 0)
            mu_buffer_append(list, &rank, sizeof rank);
    }
}

/* A value of our own that is not committed yet binds nobody, so it can be brought up to date. */
static void propose(mu_control *control, mu_agreement *agreement) {
    motion head = {
        .round = agreement->round, .subject = agreement->subject, .ballot = ++agreement->ballot};
    const mu_buffer *value = &agreement->accepted;
    agreement->present_at_ballot = mu_members_present(control);
    agreement->accepts_accounted = 0;
    agreement->voters[control->rank].accepted_ballot = head.ballot;
    if (!agreement->accepted_from_another)
        choose_value(control, agreement);
    agreement->has_accepted = !value->failed;
    if (value->failed)
        mu_control_need(control, NULL);
    for (int rank = control->rank + 1; rank < control->size && !value->failed; rank++)
        mu_links_send(control, rank,
                      MU_NOTE_WITH(MU_NOTE_PROPOSE, &head, value->data, value->length));
}

static int64_t coordinate(mu_control *control, mu_agreement *agreement) {
    int absentee = find_absentee(control, agreement);
    while (absentee >= 0 && mu_control_now(control) >= agreement->cutoff_ns &&
           !control->out_of_memory) {
        mu_members_declare_lost(control, absentee, MU_ABSENT_FROM_SHRINK, 0);
        absentee = find_absentee(control, agreement);
    }
    if (absentee >= 0 || mu_members_is_gone(control, control->rank))
        return absentee >= 0 ? agreement->cutoff_ns : MU_NEVER;
    if (agreement->present_at_ballot != mu_members_present(control))
        propose(control, agreement);
    if (all_have_accepted(control, agreement))
        mu_agreement_learn_commit(control, agreement, digest_of(&agreement->accepted),
                                  mu_members_present(control));
    return MU_NEVER;
}

int64_t mu_agreement_step(mu_control *control, mu_agreement *agreement) {
    if ((!agreement->has_joined && !agreement->voters) || !control->met ||
        mu_members_is_gone(control, control->rank))
        return MU_NEVER;
    int coordinator = mu_members_lowest(control);
    if (agreement->has_joined && agreement->joined_with != coordinator)
        join(control, agreement, coordinator);
    return coordinator == control->rank && agreement->voters ? coordinate(control, agreement)
                                                             : MU_NEVER;
}
