/* The queue of processes that want to join a group. An application is a peer info until the group
 * takes it or the joiner withdraws it; a compare-and-set decides which came first. */
#include "base/clock.h"
#include "store/launcher.h"
#include "store/meeting.h"
#include "store/saved_error.h"

#include <inttypes.h>
#include <stdlib.h>

/* A ticket that stays without its application for this long is a dead joiner's. */
#define APPLYING_TIME MU_SECOND
#define TELLING_TIME (5 * MU_SECOND)
#define WITHDRAWING_TIME (250 * MU_MS)

static const mu_bytes taken_mark = {"T", 1};
static const mu_bytes void_mark = {"V", 1};

static _Atomic bool was_admitted; /* this process, to any group */

typedef struct application {
    mu_rendezvous *rendezvous;
    mu_bytes info;
    int64_t ticket;
    bool waits; /* for an application to come */
    bool found_none;
    mu_buffer reply;
} application;

static mu_key key_of(const mu_rendezvous *rendezvous, const char *kind, int64_t ticket) {
    return mu_key_of(rendezvous, "join/%s/%" PRId64, kind, ticket);
}

static muster_status count(mu_rendezvous *rendezvous, const char *what, int64_t amount,
                           int64_t *total) {
    return mu_meeting_add(rendezvous, mu_key_of(rendezvous, "join/%s", what), amount, total);
}

static muster_status replace(application *state, mu_bytes expected, mu_bytes desired) {
    return mu_meeting_swap(state->rendezvous, key_of(state->rendezvous, "card", state->ticket),
                           expected, desired, &state->reply);
}

static bool holds(const application *state, mu_bytes value) {
    return mu_bytes_equal(mu_bytes_in(&state->reply), value);
}

/* The store's host may die, and the group's leader then hosts a new one with an empty queue. */
static muster_status persist(application *state, mu_wait_limit limit,
                             muster_status (*attempt)(application *)) {
    mu_rendezvous *rendezvous = state->rendezvous;
    for (int64_t since = mu_now();;) {
        MU_TRY(mu_meeting_connect(rendezvous, limit));
        muster_status status = attempt(state);
        if (!rendezvous->client->is_lost || !rendezvous->is_hosted_by_a_rank)
            return status;
        MU_TRY(mu_wait_limit_pause(limit, since));
    }
}

/* ---- The joiner ---- */

static muster_status submit_and_wait(application *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    do {
        MU_TRY(count(rendezvous, "applied", 1, &state->ticket));
        MU_TRY(replace(state, (mu_bytes){0}, state->info));
    } while (!holds(state, state->info));
    return mu_meeting_fetch(rendezvous, key_of(rendezvous, "answer", state->ticket),
                            rendezvous->client->limit.deadline, &state->reply);
}

static void tidy_up(application *state, bool was_answered) {
    mu_rendezvous *rendezvous = state->rendezvous;
    if (state->ticket == 0 || !rendezvous->client || rendezvous->client->is_broken)
        return;
    mu_saved_error saved = mu_error_save();
    rendezvous->client->limit = mu_wait_limit_for(WITHDRAWING_TIME);
    if (was_answered)
        mu_meeting_remove(rendezvous, key_of(rendezvous, "answer", state->ticket));
    else
        replace(state, state->info, void_mark);
    mu_error_set("%s", saved.text);
}

bool mu_rendezvous_is_idle_spare(void) {
    return mu_launcher_is_spare() && !was_admitted;
}

void mu_rendezvous_note_admission(const mu_rendezvous *rendezvous) {
    mu_launcher launcher;
    mu_launcher_store store;
    int restart_count = mu_launcher_restart_count();
    was_admitted = true;
    if (restart_count == 0 || mu_launcher_read(&launcher) != MUSTER_OK ||
        mu_launcher_find_store(&launcher, &store) != MUSTER_OK || !store.is_hosted_by_launcher)
        return;
    mu_site site = {.endpoint = store.endpoint, .file_hold = -1};
    mu_client *client = NULL;
    mu_key key;
    memcpy(site.token, rendezvous->site.token, sizeof site.token);
    snprintf(key.text, sizeof key.text, "/muster/run/joined/%d/%d", launcher.place.rank,
             restart_count);
    if (mu_site_dial(&site, mu_wait_limit_for(TELLING_TIME), &client) == MUSTER_OK)
        client->calls->set(client, MU_ONE_KEY(key.text), mu_bytes_of("1"));
    mu_client_close(&client);
}

muster_status mu_rendezvous_apply(mu_rendezvous *rendezvous, const void *info, size_t info_size,
                                  mu_wait_limit limit, void **answer, size_t *answer_size) {
    application state = {.rendezvous = rendezvous, .info = {info, info_size}};
    muster_status status = persist(&state, limit, submit_and_wait);
    tidy_up(&state, status == MUSTER_OK);
    if (status == MUSTER_OK) {
        *answer = state.reply.data;
        *answer_size = state.reply.length;
        return MUSTER_OK;
    }
    mu_buffer_free(&state.reply);
    if (status != MUSTER_PENDING)
        return status;
    return mu_error(MUSTER_ERR_TIMEOUT, "timed out: no group of this name grew at the store at %s",
                    rendezvous->site.endpoint.label);
}

/* ---- The group's leader ---- */

/* Leaves in the reply the ticket's info, or the mark that stands in its place. */
static muster_status await_info(application *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    mu_wait_limit limit = rendezvous->client->limit;
    for (;;) {
        int64_t applied = 0;
        MU_TRY(count(rendezvous, "applied", 0, &applied));
        state->found_none = !state->waits && applied < state->ticket;
        if (state->found_none)
            return MUSTER_PENDING;
        muster_status status =
            mu_meeting_fetch(rendezvous, key_of(rendezvous, "card", state->ticket),
                             mu_wait_limit_within(limit, APPLYING_TIME).deadline, &state->reply);
        if (status != MUSTER_PENDING || mu_now() >= limit.deadline)
            return status;
        if (applied >= state->ticket)
            return replace(state, (mu_bytes){0}, void_mark);
    }
}

static muster_status take_next(application *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    for (bool is_taken = false; !is_taken;) {
        MU_TRY(count(rendezvous, "served", 0, &state->ticket));
        state->ticket++;
        MU_TRY(await_info(state));
        if (state->reply.length == state->info.length) {
            memcpy((char *)state->info.data, state->reply.data, state->info.length);
            MU_TRY(replace(state, state->info, taken_mark));
            is_taken = holds(state, taken_mark);
        }
        MU_TRY(count(rendezvous, "served", 1, &(int64_t){0}));
    }
    return MUSTER_OK;
}

muster_status mu_rendezvous_take_application(mu_rendezvous *rendezvous, mu_wait_limit limit,
                                             bool waits, void *info, size_t info_size,
                                             int64_t *ticket) {
    application state = {.rendezvous = rendezvous, .info = {info, info_size}, .waits = waits};
    muster_status status = persist(&state, limit, take_next);
    mu_buffer_free(&state.reply);
    *ticket = state.ticket;
    if (status != MUSTER_PENDING || state.found_none)
        return status;
    return mu_error(MUSTER_ERR_TIMEOUT, "timed out: no process asked to join at the store at %s",
                    rendezvous->site.endpoint.label);
}

muster_status mu_rendezvous_answer(mu_rendezvous *rendezvous, int64_t ticket, const void *answer,
                                   size_t answer_size, mu_wait_limit limit) {
    if (answer_size > MU_STORE_LONGEST_VALUE)
        return mu_error(MUSTER_ERR_UNSUPPORTED, "the group is too large to describe to a joiner");
    if (!rendezvous->client || rendezvous->client->is_broken)
        return mu_error(MUSTER_ERR_RENDEZVOUS, "lost the store at %s, and the joiners with it",
                        rendezvous->site.endpoint.label);
    rendezvous->client->limit = limit;
    return mu_meeting_set(rendezvous, key_of(rendezvous, "answer", ticket),
                          (mu_bytes){answer, answer_size});
}

muster_status mu_rendezvous_count_applications(mu_rendezvous *rendezvous, mu_wait_limit limit,
                                               int64_t *waiting) {
    int64_t applied = 0;
    int64_t served = 0;
    MU_TRY(mu_meeting_connect(rendezvous, limit));
    MU_TRY(count(rendezvous, "applied", 0, &applied));
    if (applied > 0)
        MU_TRY(count(rendezvous, "served", 0, &served));
    *waiting = MU_MAX(applied - served, 0);
    return MUSTER_OK;
}

muster_status mu_rendezvous_copy(const mu_rendezvous *rendezvous, mu_rendezvous **copy) {
    mu_rendezvous *made = *copy = calloc(1, sizeof *made);
    if (!made)
        return mu_out_of_memory();
    made->references = 1;
    made->fork_generation = rendezvous->fork_generation;
    memcpy(&made->site, &rendezvous->site, offsetof(mu_site, addresses));
    made->site.file_hold = -1;
    memcpy(made->prefix, rendezvous->prefix, sizeof made->prefix);
    made->is_hosted_by_a_rank = rendezvous->is_hosted_by_a_rank;
    made->stage = MU_LEFT;
    return MUSTER_OK;
}
