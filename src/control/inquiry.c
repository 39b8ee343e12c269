#include "control/control.h"

#include <stdlib.h>

/* A rank whose operations cannot be looked at for this long says so, lest it be called frozen. */
#define TIME_TO_LOOK (200 * MU_MS)

typedef struct question {
    int64_t asker;
    uint64_t serial;
    uint64_t sequence;
} question;

typedef struct answer {
    int64_t asker;
    mu_position position;
} answer;

void mu_inquiry_free(mu_inquiry *inquiry) {
    mu_map_free(&inquiry->askers);
    free(inquiry->positions);
}

/* Returns whether it is new. Without memory it goes unanswered, which breaks nothing. */
static bool take_question(mu_control *control, int via, const question *asked) {
    mu_inquiry *inquiry = &control->inquiry;
    mu_asker *asker = mu_map_insert(&inquiry->askers, asked->asker);
    if (!asker || asked->serial <= asker->serial)
        return false;
    *asker = (mu_asker){asked->asker, asked->serial, asked->sequence, via, MU_UNANSWERED};
    if (!inquiry->owes_answers)
        inquiry->owed_ns = mu_control_now(control);
    inquiry->owes_answers = true;
    control->news |= MU_NEWS_REVIEW_DUE;
    mu_links_flood(control, MU_NOTE(MU_NOTE_QUESTION, asked));
    return true;
}

void mu_inquiry_ask(mu_control *control, uint64_t sequence) {
    mu_inquiry *inquiry = &control->inquiry;
    const mu_asker *self = mu_map_find(&inquiry->askers, control->rank);
    if (!inquiry->positions)
        inquiry->positions = calloc(control->size, sizeof *inquiry->positions);
    inquiry->sequence = sequence;
    inquiry->asked_ns = mu_control_now(control);
    inquiry->answers = 0;
    if (inquiry->positions)
        take_question(control, control->rank,
                      &(question){control->rank, self ? self->serial + 1 : 1, sequence});
}

bool mu_inquiry_receive_question(mu_control *control, int sender, mu_note *note) {
    question asked;
    if (!mu_note_take(note, &asked, sizeof asked) || !mu_control_has_rank(control, asked.asker))
        return false;
    if (asked.asker != control->rank && take_question(control, sender, &asked))
        control->inquiry.others_asked_ns = mu_control_now(control);
    return true;
}

static void keep_answer(mu_control *control, const mu_position *position) {
    mu_inquiry *inquiry = &control->inquiry;
    mu_position *kept = &inquiry->positions[position->rank];
    mu_watchdog_note_answer(control, kept->heard_ns);
    *kept = *position;
    kept->heard_ns = inquiry->answered_ns = mu_control_now(control);
    if (++inquiry->answers >= mu_members_present(control))
        control->news |= MU_NEWS_REVIEW_DUE;
}

static void pass_on(mu_control *control, const answer *given) {
    const mu_asker *asker = mu_map_find(&control->inquiry.askers, given->asker);
    if (asker && given->asker == control->rank)
        keep_answer(control, &given->position);
    else if (asker)
        mu_links_send(control, asker->via, MU_NOTE(MU_NOTE_ANSWER, given));
}

static bool is_valid_call(const mu_control *control, const mu_call *call) {
    return mu_signature_is_valid(&call->signature) &&
           (call->peer == MUSTER_ANY_RANK || mu_control_has_rank(control, call->peer));
}

bool mu_inquiry_receive_answer(mu_control *control, mu_note *note) {
    answer given;
    const mu_position *position = &given.position;
    if (!mu_note_take(note, &given, sizeof given) || !mu_control_has_rank(control, given.asker) ||
        !mu_control_has_rank(control, position->rank) ||
        !is_valid_call(control, &position->current) || !is_valid_call(control, &position->last) ||
        !is_valid_call(control, &position->asked))
        return false;
    if (given.asker != control->rank)
        control->inquiry.others_asked_ns = mu_control_now(control);
    pass_on(control, &given);
    return true;
}

static mu_position own_position(const mu_control *control, const mu_calls *calls,
                                uint64_t sequence) {
    mu_position position = {.rank = control->rank,
                            .awaited = mu_mailbox_awaited(control, NULL),
                            .collectives_posted = calls->collectives_posted,
                            .counts = calls->counts};
    mu_pending next;
    for (void *cursor = NULL; calls->next(calls->self, &cursor, &next);) {
        if (!position.current.exists || (next.call.blocks && !position.current.blocks))
            position.current = next.call;
        if (mu_kinds[next.call.signature.kind].collective && next.call.sequence == sequence)
            position.asked = next.call;
    }
    calls->recall(calls->self, sequence, &position.last, &position.asked);
    return position;
}

void mu_inquiry_answer(mu_control *control, const mu_calls *calls) {
    mu_inquiry *inquiry = &control->inquiry;
    answer own = {.asker = -1};
    uint64_t sequence = 0;
    for (size_t i = 0; i < inquiry->askers.count && inquiry->owes_answers; i++) {
        mu_asker *asker = mu_map_at(&inquiry->askers, i);
        if (asker->state == MU_ANSWERED)
            continue;
        if (own.asker < 0 || asker->sequence != sequence)
            own.position = own_position(control, calls, asker->sequence);
        sequence = asker->sequence;
        own.asker = (int64_t)asker->rank;
        asker->state = MU_ANSWERED;
        pass_on(control, &own);
    }
    inquiry->owes_answers = false;
}

int64_t mu_inquiry_step(mu_control *control) {
    mu_inquiry *inquiry = &control->inquiry;
    if (!inquiry->owes_answers)
        return MU_NEVER;
    if (mu_control_now(control) < inquiry->owed_ns + TIME_TO_LOOK)
        return inquiry->owed_ns + TIME_TO_LOOK;
    for (size_t i = 0; i < inquiry->askers.count; i++) {
        mu_asker *asker = mu_map_at(&inquiry->askers, i);
        if (asker->state != MU_UNANSWERED)
            continue;
        asker->state = MU_TOLD_STUCK;
        pass_on(control, &(answer){(int64_t)asker->rank,
                                   {.rank = control->rank, .awaited = -1, .is_stuck = true}});
    }
    return MU_NEVER;
}

const mu_position *mu_inquiry_position(const mu_control *control, int rank, int64_t since) {
    const mu_position *positions = control->inquiry.positions;
    return positions && positions[rank].heard_ns >= since ? &positions[rank] : NULL;
}

bool mu_inquiry_all_answered(const mu_control *control, int64_t since) {
    for (int rank = 0; rank < control->size; rank++) {
        const mu_position *position = mu_inquiry_position(control, rank, since);
        if ((!position || position->is_stuck) && !mu_members_is_gone(control, rank))
            return false;
    }
    return true;
}
