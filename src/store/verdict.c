#include "store/verdict.h"

#include "base/clock.h"
#include "store/saved_error.h"

#include <stdlib.h>

#define TELLING_TIME (750 * MU_MS)
/* Reading every entry is left to the first few to ask, or a timeout would cost the store n * n. */
enum { MOST_COUNTERS = 4 };

/* As stored, up to the end of the text. */
typedef struct verdict {
    int64_t given_at; /* wall time */
    int32_t status;
    char text[MU_ERROR_CAPACITY];
} verdict;

/* The store that this connection led to may be gone and another in its place, whose generations are
 * not the same, so there is no connecting again here. */
static bool begin_telling(mu_rendezvous *rendezvous) {
    mu_client *client = rendezvous->client;
    if (!client || client->is_broken)
        return false;
    client->limit = mu_wait_limit_for(TELLING_TIME);
    return true;
}

static muster_status adopt(mu_bytes stored, int64_t *age) {
    verdict found = {0};
    if (stored.length > 0)
        memcpy(&found, stored.data, MU_MIN(stored.length, sizeof found - 1));
    if (found.status <= MUSTER_PENDING || found.status > MUSTER_ERR_SYSTEM)
        return mu_error(MUSTER_ERR_RENDEZVOUS, "the store holds a damaged verdict");
    if (age)
        *age = mu_read_clock(CLOCK_REALTIME) - MU_MAX(found.given_at, 0);
    return mu_error((muster_status)found.status, "%s", found.text);
}

static void poison(mu_rendezvous *rendezvous, int64_t generation) {
    mu_keys keys;
    if (mu_entry_keys(rendezvous, generation, NULL, rendezvous->place.size, &keys) == MUSTER_OK)
        rendezvous->client->calls->set(rendezvous->client, keys,
                                       (mu_bytes){&(char){MU_ENTRY_POISON}, 1});
    mu_keys_free(&keys);
}

muster_status mu_verdict_give(mu_rendezvous *rendezvous, int64_t generation, muster_status status) {
    verdict own = {.given_at = mu_read_clock(CLOCK_REALTIME), .status = status};
    snprintf(own.text, sizeof own.text, "%s", muster_last_error());
    mu_bytes proposed = {(const char *)&own, offsetof(verdict, text) + strlen(own.text)};
    mu_buffer stored = {0};
    bool told = generation > 0 && begin_telling(rendezvous) &&
                mu_meeting_swap(rendezvous, mu_generation_key(rendezvous, generation, "verdict"),
                                (mu_bytes){0}, proposed, &stored) == MUSTER_OK;
    if (told && mu_bytes_equal(mu_bytes_in(&stored), proposed))
        poison(rendezvous, generation);
    status = adopt(told ? mu_bytes_in(&stored) : proposed, NULL);
    mu_buffer_free(&stored);
    return status;
}

muster_status mu_verdict_read(mu_rendezvous *rendezvous, int64_t generation, int64_t *age) {
    mu_buffer stored = {0};
    mu_key key = mu_generation_key(rendezvous, generation, "verdict");
    muster_status status = mu_meeting_fetch(rendezvous, key, 0, &stored);
    if (status == MUSTER_OK)
        status = adopt(mu_bytes_in(&stored), age);
    mu_buffer_free(&stored);
    return status == MUSTER_PENDING ? MUSTER_OK : status;
}

static bool is_missing(int rank, const void *present) {
    return !((const bool *)present)[rank];
}

static muster_status count_missing(mu_rendezvous *rendezvous, mu_text *missing) {
    int size = rendezvous->place.size;
    mu_keys keys;
    MU_TRY(mu_entry_keys(rendezvous, rendezvous->generation, NULL, size, &keys));
    bool *present = malloc((size_t)size * sizeof *present);
    muster_status status = present
                               ? rendezvous->client->calls->check(rendezvous->client, keys, present)
                               : mu_out_of_memory();
    if (status == MUSTER_OK)
        mu_text_add_ranks(missing, size, is_missing, present);
    free(present);
    mu_keys_free(&keys);
    return status;
}

static muster_status learn_missing(mu_rendezvous *rendezvous, mu_text *missing) {
    int64_t generation = rendezvous->generation;
    mu_key key = mu_generation_key(rendezvous, generation, "missing");
    int64_t counters = 0;
    MU_TRY(mu_meeting_add(rendezvous, mu_generation_key(rendezvous, generation, "counters"), 1,
                          &counters));
    if (counters <= MOST_COUNTERS) {
        MU_TRY(count_missing(rendezvous, missing));
        return mu_meeting_set(rendezvous, key, mu_bytes_of(missing->data));
    }
    mu_buffer counted = {0};
    muster_status status =
        mu_meeting_fetch(rendezvous, key, rendezvous->client->limit.deadline, &counted);
    if (status == MUSTER_OK)
        mu_text_add(missing, "%.*s", (int)counted.length, counted.data);
    mu_buffer_free(&counted);
    return status;
}

muster_status mu_verdict_on_missing(mu_rendezvous *rendezvous) {
    if (rendezvous->generation == 0 || !begin_telling(rendezvous))
        return MUSTER_OK;
    char storage[512];
    mu_text missing = MU_TEXT(storage);
    mu_saved_error saved = mu_error_save();
    learn_missing(rendezvous, &missing);
    if (missing.length > 0) {
        mu_error_set("timed out: %s of %d never came to the store at %s", storage,
                     rendezvous->place.size, rendezvous->site.endpoint.label);
        mu_meeting_blame_loopback(rendezvous);
        return MUSTER_ERR_TIMEOUT;
    }
    /* Poison fills every entry, and so hides who was missing. */
    muster_status status = begin_telling(rendezvous)
                               ? mu_verdict_read(rendezvous, rendezvous->generation, NULL)
                               : MUSTER_OK;
    if (status != MUSTER_OK && !rendezvous->client->is_broken)
        return status;
    return mu_error(MUSTER_OK, "%s", saved.text);
}
