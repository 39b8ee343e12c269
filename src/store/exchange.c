/* Swapping infos. A rank's Nth open of a name draws ticket N, which is the generation in which it
 * meets the others' Nth. Inside this file MUSTER_PENDING means that the deadline has passed. */
#include "base/clock.h"
#include "store/roll_call.h"
#include "store/saved_error.h"
#include "store/verdict.h"

#include <inttypes.h>

/* A rank publishes its entry right after drawing its ticket, unless it dies in between. */
#define PUBLISHING_TIME MU_SECOND
/* A failure is news to a latecomer for this long. After that it belongs to a job that is over. */
#define VERDICT_LIFE (5 * MU_SECOND)
#define LAST_WORD_TIME (100 * MU_MS)

enum { ENTRY_HEADER = 1 + sizeof(uint32_t) };

typedef struct swap {
    mu_rendezvous *rendezvous;
    const mu_exchange *exchange;
    mu_buffer own_entry;
    mu_buffer reply;
} swap;

static bool is_poison(mu_bytes entry) {
    return entry.length > 0 && entry.data[0] == MU_ENTRY_POISON;
}

static muster_status learn_of_failure(mu_rendezvous *rendezvous, int64_t *age) {
    MU_TRY(mu_verdict_read(rendezvous, rendezvous->generation, age));
    return mu_error(MUSTER_ERR_RENDEZVOUS, "another rank failed, and its verdict is gone");
}

static muster_status check_entry(const swap *state, int rank, mu_bytes entry) {
    const mu_place *place = &state->rendezvous->place;
    if (is_poison(entry))
        return learn_of_failure(state->rendezvous, NULL);
    if (entry.length != state->own_entry.length)
        return mu_error(MUSTER_ERR_RENDEZVOUS, "rank %d and rank %d run different muster versions",
                        rank, place->rank);
    const char *at = entry.data + 1;
    uint32_t size = mu_take_u32(&at);
    if (size == (uint32_t)place->size)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_RENDEZVOUS,
                    "two world sizes: rank %d has world size %" PRIu32 ", rank %d has %d", rank,
                    size, place->rank, place->size);
}

/* `*follows_own` tells whether this process drew the ticket before. */
static muster_status draw_ticket(mu_rendezvous *rendezvous, bool *follows_own) {
    mu_key key =
        mu_key_of(rendezvous, "%" PRId64 "/ticket/%d", rendezvous->session, rendezvous->place.rank);
    MU_TRY(mu_meeting_add(rendezvous, key, 1, &rendezvous->generation));
    mu_history *history = mu_history_lock(rendezvous->turn.series);
    *follows_own = history->last_ticket == rendezvous->generation - 1;
    if (!*follows_own)
        history->last_formed = 0;
    history->last_ticket = rendezvous->generation;
    mu_history_unlock();
    return MUSTER_OK;
}

static muster_status check_rank_is_free(swap *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    int rank = rendezvous->place.rank;
    int64_t previous = rendezvous->generation - 1;
    int64_t until = mu_wait_limit_within(rendezvous->client->limit, PUBLISHING_TIME).deadline;
    muster_status status = mu_meeting_fetch(rendezvous, mu_entry_key(rendezvous, previous, rank),
                                            until, &state->reply);
    if (status != MUSTER_OK || state->reply.length != state->own_entry.length)
        return status == MUSTER_PENDING ? MUSTER_OK : status;
    mu_buffer_consume(&state->reply, ENTRY_HEADER); /* which aligns the info */
    if (!state->exchange->is_held_elsewhere(state->reply.data))
        return MUSTER_OK;
    mu_error_set("rank %d is taken twice: two processes claim it at the store at %s", rank,
                 rendezvous->site.endpoint.label);
    mu_saved_error conflict = mu_error_save();
    mu_verdict_give(rendezvous, previous, MUSTER_ERR_RENDEZVOUS);
    return mu_error(MUSTER_ERR_RENDEZVOUS, "%s", conflict.text);
}

/* A rank that missed a failed generation would otherwise stay one behind the others for ever. */
static bool should_skip(mu_rendezvous *rendezvous, int64_t verdict_age) {
    mu_history *history = mu_history_lock(rendezvous->turn.series);
    bool was_skipped = history->skipped_opens > 0;
    history->skipped_opens -= was_skipped;
    mu_history_unlock();
    return was_skipped || verdict_age > VERDICT_LIFE;
}

static muster_status publish(swap *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    for (;;) {
        bool follows_own = false;
        MU_TRY(draw_ticket(rendezvous, &follows_own));
        if (rendezvous->generation > 1 && !follows_own)
            MU_TRY(check_rank_is_free(state));
        mu_key key = mu_entry_key(rendezvous, rendezvous->generation, rendezvous->place.rank);
        MU_TRY(mu_meeting_swap(rendezvous, key, (mu_bytes){0}, mu_bytes_in(&state->own_entry),
                               &state->reply));
        if (!is_poison(mu_bytes_in(&state->reply)))
            return MUSTER_OK;
        int64_t age = -1;
        muster_status status = learn_of_failure(rendezvous, &age);
        if (rendezvous->client->is_broken || !should_skip(rendezvous, age))
            return status;
    }
}

static muster_status await_rank_0(swap *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    /* A PyTorch rank 0 that hosts the store goes on only when all have been counted here. */
    if (rendezvous->is_hosted_by_a_rank && rendezvous->generation == 1)
        MU_TRY(mu_meeting_add(rendezvous, (mu_key){"init/"}, 1, &(int64_t){0}));
    MU_TRY(mu_meeting_fetch(rendezvous, mu_entry_key(rendezvous, rendezvous->generation, 0),
                            rendezvous->client->limit.deadline, &state->reply));
    rendezvous->has_seen_rank_0 = true;
    rendezvous->rank_0_hosts = state->reply.length > 0 && state->reply.data[0] == MU_ENTRY_HOST;
    return check_entry(state, 0, mu_bytes_in(&state->reply));
}

static muster_status pair_up(swap *state, mu_wait_limit limit) {
    mu_rendezvous *rendezvous = state->rendezvous;
    rendezvous->generation = 0;
    MU_TRY(mu_meeting_connect(rendezvous, limit));
    if (rendezvous->needs_roll_call)
        MU_TRY(mu_roll_call_enter(rendezvous));
    MU_TRY(publish(state));
    if (rendezvous->place.rank != 0)
        return await_rank_0(state);
    rendezvous->has_seen_rank_0 = true;
    return rendezvous->needs_roll_call ? mu_roll_call_answer(rendezvous) : MUSTER_OK;
}

/* Rank 0 may be closing one group, and its store with it, to open the next. */
static bool should_start_again(const mu_rendezvous *rendezvous) {
    return rendezvous->is_hosted_by_a_rank && !rendezvous->has_seen_rank_0 && rendezvous->client &&
           rendezvous->client->is_lost;
}

static muster_status copy_infos(const swap *state) {
    const mu_exchange *exchange = state->exchange;
    const char *at = state->reply.data;
    for (int i = 0; i < exchange->wanted_count; i++) {
        mu_bytes entry = mu_take_string(&at);
        MU_TRY(check_entry(state, exchange->wanted[i], entry));
        memcpy((char *)exchange->infos + i * exchange->info_size, entry.data + ENTRY_HEADER,
               exchange->info_size);
    }
    return MUSTER_OK;
}

static muster_status fetch_infos(swap *state) {
    mu_rendezvous *rendezvous = state->rendezvous;
    mu_client *client = rendezvous->client;
    mu_keys keys;
    MU_TRY(mu_entry_keys(rendezvous, rendezvous->generation, state->exchange->wanted,
                         state->exchange->wanted_count, &keys));
    state->reply.length = 0;
    muster_status status = mu_client_fetch(client, keys, client->limit.deadline, &state->reply);
    mu_keys_free(&keys);
    return status == MUSTER_OK ? copy_infos(state) : status;
}

static muster_status swap_infos(swap *state, mu_wait_limit limit) {
    mu_rendezvous *rendezvous = state->rendezvous;
    mu_put_byte(&state->own_entry, rendezvous->site.hosted ? MU_ENTRY_HOST : MU_ENTRY_GUEST);
    mu_put_u32(&state->own_entry, (uint32_t)rendezvous->place.size);
    mu_buffer_append(&state->own_entry, state->exchange->info, state->exchange->info_size);
    if (state->own_entry.failed)
        return mu_out_of_memory();
    MU_TRY(mu_turn_await(&rendezvous->turn, limit));
    muster_status status = pair_up(state, limit);
    for (int64_t since = mu_now(); status != MUSTER_OK && should_start_again(rendezvous);) {
        MU_TRY(mu_wait_limit_pause(limit, since));
        status = pair_up(state, limit);
    }
    MU_TRY(status);
    mu_turn_end(&rendezvous->turn);
    return fetch_infos(state);
}

static muster_status explain_timeout(mu_rendezvous *rendezvous) {
    const char *label = rendezvous->site.endpoint.label;
    MU_TRY(mu_verdict_on_missing(rendezvous));
    if (!rendezvous->has_seen_rank_0)
        return mu_error(MUSTER_ERR_TIMEOUT, "timed out: rank 0 never came to the store at %s",
                        label);
    return mu_error(MUSTER_ERR_TIMEOUT, "timed out: the store at %s %s", label,
                    rendezvous->client->is_broken ? "does not say who is missing"
                                                  : "saw the last ranks come too late");
}

/* Until its entry says otherwise, rank 0 is taken to host a store that no launcher does. */
static bool is_store_rank_0s(const mu_rendezvous *rendezvous) {
    if (rendezvous->has_seen_rank_0)
        return rendezvous->rank_0_hosts;
    return rendezvous->is_hosted_by_a_rank && rendezvous->place.rank != 0;
}

static muster_status explain(mu_rendezvous *rendezvous, muster_status status) {
    if (status == MUSTER_PENDING)
        status = explain_timeout(rendezvous);
    if (!rendezvous->client)
        return mu_meeting_blame_host(rendezvous, status);
    if (status == MUSTER_ERR_SYSTEM && !strstr(muster_last_error(), "rank "))
        return mu_error(status, "rank %d: %s", rendezvous->place.rank, muster_last_error());
    if (!rendezvous->client->is_broken || !is_store_rank_0s(rendezvous))
        return status;
    if (status == MUSTER_ERR_TIMEOUT)
        return mu_error(status, "%s; rank 0 hosts it", muster_last_error());
    if (!rendezvous->client->is_lost)
        return status;
    return mu_error(MUSTER_ERR_PEER_LOST, "rank 0 died or gave up, and it hosted the store: %s",
                    muster_last_error());
}

static muster_status conclude(mu_rendezvous *rendezvous, muster_status status) {
    bool is_first_failure = rendezvous->stage != MU_NOT_MET;
    rendezvous->stage = MU_NOT_MET;
    status = mu_verdict_give(rendezvous, rendezvous->generation, status);
    mu_turn_end(&rendezvous->turn);
    if (is_first_failure && rendezvous->place.size > 1)
        mu_hosted_linger(rendezvous->site.hosted);
    return status;
}

muster_status mu_rendezvous_exchange(mu_rendezvous *rendezvous, const mu_exchange *exchange,
                                     mu_wait_limit limit) {
    swap state = {.rendezvous = rendezvous, .exchange = exchange};
    bool has_store = rendezvous->site.endpoint.kind != MU_NO_STORE;
    muster_status status = has_store ? swap_infos(&state, limit) : MUSTER_OK;
    mu_buffer_free(&state.own_entry);
    mu_buffer_free(&state.reply);
    if (status == MUSTER_OK) {
        rendezvous->stage = MU_MET;
        return MUSTER_OK;
    }
    /* Whoever cancelled knows why, and says so through mu_rendezvous_fail. */
    if (status == MUSTER_ERR_ABORTED && mu_wait_limit_is_cancelled(limit))
        return status;
    return conclude(rendezvous, explain(rendezvous, status));
}

/* A rank that fails early still owes its peers the news, if the store is there to take it. */
static void draw_last_ticket(mu_rendezvous *rendezvous) {
    mu_wait_limit limit = mu_wait_limit_for(LAST_WORD_TIME);
    if (rendezvous->needs_roll_call)
        rendezvous->session = mu_history_read(rendezvous->turn.series).session;
    if (!rendezvous->turn.is_queued || (rendezvous->needs_roll_call && rendezvous->session == 0) ||
        mu_turn_await(&rendezvous->turn, limit) != MUSTER_OK)
        return;
    if (!rendezvous->client)
        mu_site_dial(&rendezvous->site, limit, &rendezvous->client);
    if (!rendezvous->client || rendezvous->client->is_broken)
        return;
    rendezvous->client->limit = limit;
    draw_ticket(rendezvous, &(bool){false});
}

muster_status mu_rendezvous_fail(mu_rendezvous *rendezvous, muster_status status,
                                 const char *text) {
    mu_error_set("%s", text);
    if (rendezvous->stage == MU_LEFT || rendezvous->is_joiner)
        return status;
    mu_saved_error saved = mu_error_save();
    if (rendezvous->generation == 0)
        draw_last_ticket(rendezvous);
    return conclude(rendezvous, mu_error(status, "%s", saved.text));
}

muster_status mu_rendezvous_find_missing(mu_rendezvous *rendezvous) {
    return mu_verdict_on_missing(rendezvous);
}
