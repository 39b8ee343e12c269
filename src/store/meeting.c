#include "store/meeting.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

mu_key mu_key_of(const mu_rendezvous *rendezvous, const char *format, ...) {
    mu_key key;
    char *rest = stpcpy(key.text, rendezvous->prefix);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, (size_t)(key.text + sizeof key.text - rest), format, arguments);
    va_end(arguments);
    return key;
}

mu_key mu_generation_key(const mu_rendezvous *rendezvous, int64_t generation, const char *leaf) {
    return mu_key_of(rendezvous, "%" PRId64 "/%" PRId64 "/%s", rendezvous->session, generation,
                     leaf);
}

mu_key mu_entry_key(const mu_rendezvous *rendezvous, int64_t generation, int rank) {
    char digits[16];
    snprintf(digits, sizeof digits, "%d", rank);
    return mu_generation_key(rendezvous, generation, digits);
}

/* One block holds the pointers and then the keys that they point at. */
muster_status mu_keys_create(size_t count, mu_keys *keys) {
    const char **names = malloc(MU_MAX(count, 1) * (sizeof(char *) + sizeof(mu_key)));
    *keys = (mu_keys){names, 0};
    if (!names)
        return mu_out_of_memory();
    for (size_t i = 0; i < count; i++)
        names[i] = (char *)(names + count) + i * sizeof(mu_key);
    return MUSTER_OK;
}

void mu_keys_put(mu_keys *keys, mu_key key) {
    memcpy((char *)keys->names[keys->count++], key.text, strlen(key.text) + 1);
}

void mu_keys_free(mu_keys *keys) {
    free((void *)keys->names);
    *keys = (mu_keys){0};
}

muster_status mu_entry_keys(const mu_rendezvous *rendezvous, int64_t generation, const int *ranks,
                            int count, mu_keys *keys) {
    MU_TRY(mu_keys_create((size_t)count, keys));
    for (int i = 0; i < count; i++)
        mu_keys_put(keys, mu_entry_key(rendezvous, generation, ranks ? ranks[i] : i));
    return MUSTER_OK;
}

/* At first it falls to rank 0 to host. Later it falls to whoever leads a growing group. */
static bool may_host(const mu_rendezvous *rendezvous) {
    bool is_rank_0 = rendezvous->place.rank == 0 && !rendezvous->is_joiner;
    return rendezvous->is_hosted_by_a_rank && (is_rank_0 || rendezvous->stage == MU_LEFT);
}

muster_status mu_meeting_connect(mu_rendezvous *rendezvous, mu_wait_limit limit) {
    if (rendezvous->site.endpoint.kind == MU_NO_STORE)
        return mu_error(MUSTER_ERR_INVALID,
                        "the group was opened with no rendezvous, so nobody can join it");
    if (rendezvous->client && rendezvous->client->is_broken)
        mu_client_close(&rendezvous->client);
    if (!rendezvous->client)
        MU_TRY(
            mu_site_connect(&rendezvous->site, may_host(rendezvous), limit, &rendezvous->client));
    rendezvous->client->limit = limit;
    return MUSTER_OK;
}

#define HOW_TO_OPEN_UP \
    "on rank 0's machine use 0.0.0.0 in its place, or set MUSTER_INTERFACE or LOCAL_WORLD_SIZE"

void mu_meeting_blame_loopback(const mu_rendezvous *rendezvous) {
    const mu_site *site = &rendezvous->site;
    if (rendezvous->lacks_sign_of_machines && (site->hosted || rendezvous->rank_0_hosts) &&
        mu_classify_name(site->endpoint.name) == MU_LOCALHOST)
        mu_error_set("%s; as its address is localhost, the store listens on loopback only, where "
                     "other machines cannot reach it: " HOW_TO_OPEN_UP,
                     muster_last_error());
}

/* This rank cannot see what rank 0 calls the store. */
static bool may_be_shut_out(const mu_rendezvous *rendezvous) {
    const mu_addresses *addresses = &rendezvous->site.addresses;
    return rendezvous->lacks_sign_of_machines && addresses->count > 0 &&
           !mu_address_is_loopback(&addresses->list[0]);
}

muster_status mu_meeting_blame_host(const mu_rendezvous *rendezvous, muster_status status) {
    bool misses_rank_0 =
        status == MUSTER_ERR_TIMEOUT && rendezvous->is_hosted_by_a_rank && !may_host(rendezvous);
    if (misses_rank_0)
        mu_error_set("timed out: rank 0, which is to host the store, never came: %s",
                     muster_last_error());
    if (misses_rank_0 && may_be_shut_out(rendezvous))
        mu_error_set("%s; if rank 0 was given localhost as the address, its store listens on "
                     "loopback only: " HOW_TO_OPEN_UP,
                     muster_last_error());
    if (status != MUSTER_ERR_ABORTED && rendezvous->has_derived_address)
        mu_error_set("%s; that address was derived from the job, so set MASTER_ADDR to rank 0's "
                     "machine and MASTER_PORT to a free port on it",
                     muster_last_error());
    return status;
}

muster_status mu_meeting_add(mu_rendezvous *rendezvous, mu_key key, int64_t amount,
                             int64_t *total) {
    MU_TRY(rendezvous->client->calls->add(rendezvous->client, key.text, amount, total));
    /* These counters start at 0 and only rise, so any other sum is somebody else's doing. */
    if (*total >= amount && *total < INT64_MAX / 2)
        return MUSTER_OK;
    *total = 0;
    return mu_error(MUSTER_ERR_RENDEZVOUS, "the store at %s holds a damaged counter",
                    rendezvous->site.endpoint.label);
}

muster_status mu_meeting_set(mu_rendezvous *rendezvous, mu_key key, mu_bytes value) {
    return rendezvous->client->calls->set(rendezvous->client, MU_ONE_KEY(key.text), value);
}

muster_status mu_meeting_swap(mu_rendezvous *rendezvous, mu_key key, mu_bytes expected,
                              mu_bytes desired, mu_buffer *value) {
    value->length = 0;
    rendezvous->client->wakes_waiters = true;
    return rendezvous->client->calls->compare_set(rendezvous->client, key.text, expected, desired,
                                                  value);
}

muster_status mu_meeting_fetch(mu_rendezvous *rendezvous, mu_key key, int64_t until,
                               mu_buffer *value) {
    value->length = 0;
    MU_TRY(mu_client_fetch(rendezvous->client, MU_ONE_KEY(key.text), until, value));
    mu_buffer_consume(value, sizeof(uint64_t));
    return MUSTER_OK;
}

muster_status mu_meeting_remove(mu_rendezvous *rendezvous, mu_key key) {
    return rendezvous->client->calls->remove(rendezvous->client, key.text);
}
