#include "control/control.h"

#include <stdlib.h>

void mu_shrink_init(mu_shrink *shrink) {
    shrink->agreement.subject = MU_WHO_IS_GONE;
}

void mu_shrink_free(mu_shrink *shrink) {
    mu_agreement_free(&shrink->agreement);
}

void mu_shrink_start(mu_control *control, bool had_met, int64_t deadline) {
    mu_shrink *shrink = &control->shrink;
    shrink->state = MU_SHRINK_RUNNING;
    shrink->round = shrink->agreement.round;
    shrink->deadline = deadline;
    if (had_met) {
        mu_agreement_join(&shrink->agreement, false, deadline);
    } else {
        shrink->state = MU_SHRINK_NEVER_MET;
        mu_members_leave(control, 0);
    }
}

/* A rank that has shrunk and closed can no longer announce the COMMIT, so its farewell stands in.
 * One that went on without this rank counts only if it cannot be the one that was cut off. */
void mu_shrink_learn_farewell(mu_control *control, const mu_farewell *farewell) {
    mu_agreement *agreement = &control->shrink.agreement;
    if (farewell->shrinks <= agreement->round ||
        (farewell->shrinks == agreement->round + 1 &&
         mu_agreement_learn_commit(control, agreement, farewell->survivors_digest,
                                   farewell->backers)))
        return;
    if (farewell->backers > control->size / 2 || mu_liveness_was_stopped(control))
        mu_members_declare_lost(control, control->rank, MU_LEFT_BEHIND, 0);
}

static mu_shrink_state judge(const mu_control *control) {
    const mu_shrink *shrink = &control->shrink;
    if (mu_members_is_gone(control, control->rank))
        return MU_SHRINK_LEFT_OUT;
    if (shrink->agreement.round > shrink->round)
        return MU_SHRINK_AGREED;
    return mu_control_now(control) >= shrink->deadline ? MU_SHRINK_TIMED_OUT : MU_SHRINK_RUNNING;
}

int64_t mu_shrink_step(mu_control *control) {
    mu_shrink *shrink = &control->shrink;
    int64_t due = mu_agreement_step(control, &shrink->agreement);
    if (shrink->state != MU_SHRINK_RUNNING)
        return due;
    shrink->state = judge(control);
    if (shrink->state == MU_SHRINK_RUNNING)
        return MU_MIN(due, shrink->deadline);
    control->news |= MU_NEWS_FOR_CALLERS;
    /* A rank that cannot play its part leaves, so that the others need not wait for it. */
    if (shrink->state != MU_SHRINK_AGREED)
        mu_members_leave(control, 0);
    return due;
}

static muster_status explain_failure(mu_control *control, mu_text *reason) {
    if (control->out_of_memory) {
        mu_text_add(reason, "out of memory");
        return MUSTER_ERR_SYSTEM;
    }
    if (control->shrink.state == MU_SHRINK_NEVER_MET) {
        mu_text_add(reason, "its ranks never all met: %s",
                    control->failed ? control->verdict.text : "it is still forming");
        return MUSTER_ERR_RENDEZVOUS;
    }
    if (control->shrink.state == MU_SHRINK_TIMED_OUT) {
        mu_text_add(reason, "timed out waiting for rank %d to name the survivors",
                    mu_members_job_rank(control, mu_members_lowest(control)));
        return MUSTER_ERR_TIMEOUT;
    }
    mu_text_add(reason, "rank %d (this one) was taken for lost, and the others go on without it",
                mu_members_job_rank(control, control->rank));
    return MUSTER_ERR_PEER_LOST;
}

static int compare_ranks(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static bool is_left_out(int rank, const void *arg) {
    const mu_buffer *list = arg;
    return list->length > 0 && bsearch(&(int32_t){rank}, list->data, list->length / sizeof(int32_t),
                                       sizeof(int32_t), compare_ranks);
}

muster_status mu_shrink_finish(mu_control *control, int min_size, int *ranks, int *count,
                               mu_text *reason) {
    const mu_agreement *agreed = &control->shrink.agreement;
    const mu_buffer *left_out = &agreed->committed;
    if (control->shrink.state != MU_SHRINK_AGREED)
        return explain_failure(control, reason);
    control->shrink.state = MU_SHRINK_IDLE;
    *count = 0;
    for (int rank = 0; rank < control->size; rank++) {
        if (!is_left_out(rank, left_out))
            ranks[(*count)++] = rank;
    }
    if (is_left_out(control->rank, left_out)) {
        mu_text_add(reason, "the others go on without ");
        mu_text_add_members(reason, control, is_left_out, left_out);
    } else if (*count < min_size) {
        mu_text_add(reason, "without ");
        mu_text_add_members(reason, control, is_left_out, left_out);
        mu_text_add(reason, ", only %d of the %d needed remain", *count, min_size);
    } else if (agreed->backers < min_size) {
        mu_text_add(reason, "more ranks were lost meanwhile, and only %d of the %d needed remain",
                    agreed->backers, min_size);
    } else {
        return MUSTER_OK;
    }
    return MUSTER_ERR_PEER_LOST;
}
