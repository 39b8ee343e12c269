/* The public store API. Each call borrows a client from a pool, so that one thread's wait holds up
 * no other thread. */
#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/lock.h"
#include "store/site.h"

#include <stdlib.h>

struct muster_store {
    mu_site site;
    int64_t timeout_ms;
    unsigned fork_generation;
    mu_lock lock;
    mu_client *idle;
};

/* One call: its client, and its keys as they travel. */
typedef struct call {
    muster_store *store;
    mu_client *client;
    mu_keys keys;
    mu_buffer result;
} call;

const mu_site *mu_store_site(const muster_store *store) {
    return &store->site;
}

/* ---- Handles ---- */

static muster_status create(const char *address, int64_t timeout_ms, muster_store **store) {
    mu_settings settings;
    mu_endpoint endpoint;
    if (store)
        *store = NULL;
    if (!address || !store)
        return mu_error(MUSTER_ERR_INVALID, "the address or the place for the store is NULL");
    if (timeout_ms < 0)
        return mu_error(MUSTER_ERR_INVALID, "timeout_ms is negative");
    MU_TRY(mu_settings_read(&settings));
    MU_TRY(mu_endpoint_parse(address, &endpoint));
    *store = calloc(1, sizeof **store);
    if (!*store)
        return mu_out_of_memory();
    mu_site_init(&(*store)->site, &endpoint, &settings);
    (*store)->timeout_ms = timeout_ms ? timeout_ms : settings.timeout_ms;
    (*store)->fork_generation = mu_fork_generation();
    return MUSTER_OK;
}

static muster_status keep_if(muster_status status, muster_store **store) {
    if (status != MUSTER_OK) {
        muster_store_close(*store);
        *store = NULL;
    }
    return status == MUSTER_PENDING ? MUSTER_ERR_RENDEZVOUS : status;
}

static mu_wait_limit limit_of(const muster_store *store) {
    return (mu_wait_limit){.deadline = mu_deadline_in(store->timeout_ms), .cancel_fd = -1};
}

muster_status muster_store_serve(const char *address, muster_store **store) {
    MU_TRY(create(address, 0, store));
    mu_site *site = &(*store)->site;
    if (site->endpoint.kind != MU_TCP_STORE)
        return keep_if(mu_refuse_text("the address to serve", "tcp://host:port", address), store);
    return keep_if(mu_site_host(site, limit_of(*store)), store);
}

muster_status muster_store_connect(const char *address, int64_t timeout_ms, muster_store **store) {
    MU_TRY(create(address, timeout_ms, store));
    mu_site *site = &(*store)->site;
    if (site->endpoint.kind == MU_TCP_STORE && site->endpoint.port == 0)
        return keep_if(mu_refuse_text("the port to connect to", "above 0", address), store);
    return keep_if(mu_site_connect(site, false, limit_of(*store), &(*store)->idle), store);
}

int muster_store_port(const muster_store *store) {
    return store && store->site.endpoint.kind == MU_TCP_STORE ? store->site.endpoint.port : -1;
}

void muster_store_close(muster_store *store) {
    /* In a forked child the descriptors are closed already, and their numbers may be in use. */
    if (!store || store->fork_generation != mu_fork_generation())
        return;
    while (store->idle) {
        mu_client *client = store->idle;
        store->idle = client->next_idle;
        mu_client_close(&client);
    }
    mu_site_close(&store->site);
    free(store);
}

void muster_store_free(void *value) {
    free(value);
}

/* ---- Calls ---- */

static muster_status check_keys(const char *const *keys, size_t count, size_t *bytes) {
    if (count > MU_STORE_LONGEST_LIST)
        return mu_error(MUSTER_ERR_INVALID, "a call takes at most %zu keys", MU_STORE_LONGEST_LIST);
    for (size_t i = 0; i < count; i++) {
        if (!keys || !keys[i])
            return mu_error(MUSTER_ERR_INVALID, "a key is NULL");
        size_t length = strlen(keys[i]);
        if (length >= MU_STORE_LONGEST_KEY)
            return mu_error(MUSTER_ERR_INVALID, "a key has at most %zu bytes, not %zu",
                            MU_STORE_LONGEST_KEY - 1, length);
        *bytes += sizeof(char *) + sizeof "/" + length;
    }
    return MUSTER_OK;
}

static muster_status check_value(const void *value, size_t length) {
    if (!value && length > 0)
        return mu_error(MUSTER_ERR_INVALID, "a value of %zu bytes is NULL", length);
    if (length > MU_STORE_LONGEST_VALUE)
        return mu_error(MUSTER_ERR_INVALID, "a value has at most %zu bytes, not %zu",
                        MU_STORE_LONGEST_VALUE, length);
    return MUSTER_OK;
}

static muster_status clear_result(void **value, size_t *length) {
    if (!value || !length)
        return mu_error(MUSTER_ERR_INVALID, "the place for the value or its length is NULL");
    *value = NULL;
    *length = 0;
    return MUSTER_OK;
}

/* One block holds the pointers and then the keys, each with PyTorch's leading slash. */
static muster_status prefix_keys(const char *const *keys, size_t count, mu_keys *prefixed) {
    size_t bytes = 1;
    MU_TRY(check_keys(keys, count, &bytes));
    const char **names = malloc(bytes);
    if (!names)
        return mu_out_of_memory();
    char *at = (char *)(names + count);
    for (size_t i = 0; i < count; i++) {
        names[i] = at;
        *at = '/';
        at = stpcpy(at + 1, keys[i]) + 1;
    }
    *prefixed = (mu_keys){names, count};
    return MUSTER_OK;
}

static muster_status borrow(muster_store *store, mu_client **client) {
    mu_lock_take(&store->lock);
    *client = store->idle;
    if (*client)
        store->idle = (*client)->next_idle;
    mu_lock_drop(&store->lock);
    if (*client) {
        (*client)->limit = limit_of(store);
        return MUSTER_OK;
    }
    muster_status status = mu_site_dial(&store->site, limit_of(store), client);
    if (status != MUSTER_PENDING)
        return status;
    return mu_error(MUSTER_ERR_RENDEZVOUS, "lost the store at %s: %s", store->site.endpoint.label,
                    muster_last_error());
}

static muster_status finish(call *made, muster_status status) {
    muster_store *store = made->store;
    if (made->client && made->client->is_broken)
        mu_client_close(&made->client);
    if (made->client) {
        mu_lock_take(&store->lock);
        made->client->next_idle = store->idle;
        store->idle = made->client;
        mu_lock_drop(&store->lock);
    }
    free((void *)made->keys.names);
    mu_buffer_free(&made->result);
    return status;
}

static muster_status begin(call *made, muster_store *store, const char *const *keys, size_t count) {
    *made = (call){.store = store};
    if (!store)
        return mu_error(MUSTER_ERR_INVALID, "the store is NULL");
    if (store->fork_generation != mu_fork_generation())
        return mu_error(MUSTER_ERR_INVALID, "the store was opened before a fork; connect again");
    MU_TRY(prefix_keys(keys, count, &made->keys));
    muster_status status = borrow(store, &made->client);
    return status == MUSTER_OK ? MUSTER_OK : finish(made, status);
}

/* A server gives no reason for hanging up, so the error offers the one that fits the call. */
static muster_status suggest(const call *made, muster_status status, const char *reason) {
    if (!made->client->is_lost)
        return status;
    return mu_error(status, "%s (a store also hangs up when %s)", muster_last_error(), reason);
}

static muster_status hand_over(call *made, muster_status status, void **value, size_t *length) {
    if (status != MUSTER_OK)
        return finish(made, status);
    mu_put_byte(&made->result, '\0');
    if (made->result.failed)
        return finish(made, mu_out_of_memory());
    *value = made->result.data;
    *length = made->result.length - 1;
    made->result = (mu_buffer){0};
    return finish(made, MUSTER_OK);
}

/* The time spent waiting for keys does not count against the store's own deadline. */
static muster_status await_keys(call *made, int64_t wait_ms) {
    mu_client *client = made->client;
    int64_t until = wait_ms < 0 ? client->limit.deadline : mu_deadline_in(wait_ms);
    muster_status status = client->calls->wait(client, made->keys, until);
    client->limit = limit_of(made->store);
    if (status != MUSTER_PENDING || wait_ms >= 0)
        return status;
    char key[MU_STORE_LABEL_CAPACITY];
    mu_text text = MU_TEXT(key);
    mu_text_add_quoted(&text, made->keys.names[0] + 1);
    return mu_error(MUSTER_ERR_TIMEOUT, "key %s%s did not appear in the store at %s", key,
                    made->keys.count > 1 ? " or a later one" : "", client->label);
}

muster_status muster_store_set(muster_store *store, const char *key, const void *value,
                               size_t length) {
    call made;
    MU_TRY(check_value(value, length));
    MU_TRY(begin(&made, store, &key, 1));
    muster_status status =
        made.client->calls->set(made.client, made.keys, (mu_bytes){value, length});
    return finish(&made, suggest(&made, status, "it is full"));
}

muster_status muster_store_get(muster_store *store, const char *key, int64_t wait_ms, void **value,
                               size_t *length) {
    call made;
    MU_TRY(clear_result(value, length));
    MU_TRY(begin(&made, store, &key, 1));
    muster_status status = await_keys(&made, wait_ms);
    if (status == MUSTER_OK)
        status = made.client->calls->get(made.client, made.keys, &made.result);
    if (status == MUSTER_OK)
        mu_buffer_consume(&made.result, sizeof(uint64_t));
    return hand_over(&made, status, value, length);
}

muster_status muster_store_wait(muster_store *store, const char *const *keys, size_t count,
                                int64_t wait_ms) {
    call made;
    MU_TRY(begin(&made, store, keys, count));
    return finish(&made, count > 0 ? await_keys(&made, wait_ms) : MUSTER_OK);
}

muster_status muster_store_add(muster_store *store, const char *key, int64_t amount,
                               int64_t *total) {
    call made;
    int64_t ignored = 0;
    MU_TRY(begin(&made, store, &key, 1));
    muster_status status =
        made.client->calls->add(made.client, made.keys.names[0], amount, total ? total : &ignored);
    return finish(&made, suggest(&made, status, "the key holds no number, or the sum overflows"));
}

/* The protocol answers `expected` for a key that stays absent, which looks like a value. */
static muster_status forget_echo(call *made, mu_bytes expected) {
    bool present = true;
    if (expected.length > 0 && mu_bytes_equal(mu_bytes_in(&made->result), expected))
        MU_TRY(made->client->calls->check(made->client, made->keys, &present));
    if (!present)
        made->result.length = 0;
    return MUSTER_OK;
}

muster_status muster_store_compare_set(muster_store *store, const char *key, const void *expected,
                                       size_t expected_length, const void *desired,
                                       size_t desired_length, void **value, size_t *length) {
    call made;
    mu_bytes old = {expected, expected_length};
    MU_TRY(clear_result(value, length));
    MU_TRY(check_value(expected, expected_length));
    MU_TRY(check_value(desired, desired_length));
    MU_TRY(begin(&made, store, &key, 1));
    muster_status status = made.client->calls->compare_set(
        made.client, made.keys.names[0], old, (mu_bytes){desired, desired_length}, &made.result);
    if (status == MUSTER_OK)
        status = forget_echo(&made, old);
    return hand_over(&made, suggest(&made, status, "it is full"), value, length);
}

muster_status muster_store_remove(muster_store *store, const char *key) {
    call made;
    MU_TRY(begin(&made, store, &key, 1));
    return finish(&made, made.client->calls->remove(made.client, made.keys.names[0]));
}
