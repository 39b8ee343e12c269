#include "store/roll_call.h"

#include "base/clock.h"
#include "base/error.h"
#include "store/verdict.h"

#include <inttypes.h>

static mu_key answer_key(const mu_rendezvous *rendezvous, int64_t call) {
    return mu_key_of(rendezvous, "roll/answer/%" PRId64, call);
}

static muster_status count_hearers(mu_rendezvous *rendezvous, int64_t amount, int64_t *total) {
    return mu_meeting_add(rendezvous, mu_generation_key(rendezvous, 0, "heard"), amount, total);
}

static muster_status call_rank_0(mu_rendezvous *rendezvous) {
    int64_t count = 0;
    mu_buffer answer = {0};
    MU_TRY(mu_meeting_add(rendezvous, mu_key_of(rendezvous, "roll/calls"), 1, &count));
    muster_status status = mu_meeting_fetch(rendezvous, answer_key(rendezvous, count),
                                            rendezvous->client->limit.deadline, &answer);
    if (status == MUSTER_OK && answer.length == sizeof rendezvous->session)
        memcpy(&rendezvous->session, answer.data, answer.length);
    mu_buffer_free(&answer);
    return status == MUSTER_OK ? count_hearers(rendezvous, 1, &count) : status;
}

muster_status mu_roll_call_enter(mu_rendezvous *rendezvous) {
    uint64_t series = rendezvous->turn.series;
    rendezvous->session = mu_history_read(series).session;
    if (rendezvous->session != 0)
        return MUSTER_OK;
    if (rendezvous->place.rank == 0)
        MU_TRY(mu_meeting_add(rendezvous, mu_key_of(rendezvous, "roll/sessions"), 1,
                              &rendezvous->session));
    else
        MU_TRY(call_rank_0(rendezvous));
    mu_history_lock(series)->session = rendezvous->session;
    mu_history_unlock();
    return MUSTER_OK;
}

/* The calls of dead processes cannot be told from the others, and are answered too. */
static muster_status answer_new_calls(mu_rendezvous *rendezvous, int64_t *answered) {
    int64_t calls = 0;
    mu_keys keys;
    MU_TRY(mu_meeting_add(rendezvous, mu_key_of(rendezvous, "roll/calls"), 0, &calls));
    if (calls <= *answered)
        return MUSTER_OK;
    calls = MU_MIN(calls, *answered + (int64_t)MU_STORE_LONGEST_LIST);
    MU_TRY(mu_keys_create((size_t)(calls - *answered), &keys));
    while (*answered < calls)
        mu_keys_put(&keys, answer_key(rendezvous, ++*answered));
    mu_bytes session = {(const char *)&rendezvous->session, sizeof rendezvous->session};
    muster_status status = rendezvous->client->calls->set(rendezvous->client, keys, session);
    mu_keys_free(&keys);
    return status;
}

muster_status mu_roll_call_answer(mu_rendezvous *rendezvous) {
    uint64_t series = rendezvous->turn.series;
    if (mu_history_read(series).has_called_roll)
        return MUSTER_OK;
    for (int64_t since = mu_now(), answered = 0, hearers = 0;;) {
        MU_TRY(answer_new_calls(rendezvous, &answered));
        MU_TRY(count_hearers(rendezvous, 0, &hearers));
        if (hearers >= rendezvous->place.size - 1)
            break;
        MU_TRY(mu_verdict_read(rendezvous, rendezvous->generation, NULL));
        MU_TRY(mu_wait_limit_pause(rendezvous->client->limit, since));
    }
    mu_history_lock(series)->has_called_roll = true;
    mu_history_unlock();
    return MUSTER_OK;
}
