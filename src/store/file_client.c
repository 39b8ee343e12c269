#include "base/clock.h"
#include "base/error.h"
#include "store/client.h"
#include "store/journal.h"

#include <stdlib.h>

typedef struct file_client {
    mu_client base;
    mu_journal journal;
} file_client;

static mu_journal *journal_of(mu_client *client) {
    return &MU_CONTAINER(client, file_client, base)->journal;
}

static muster_status begin(mu_client *client, bool to_write) {
    return mu_journal_begin(journal_of(client), to_write, client->limit);
}

/* `result` may be NULL. */
static muster_status end(mu_client *client, const mu_buffer *result) {
    return mu_journal_end(journal_of(client),
                          result && result->failed ? mu_out_of_memory() : MUSTER_OK);
}

static mu_bytes value_of(mu_client *client, const char *key) {
    return mu_table_get(&journal_of(client)->table, mu_bytes_of(key));
}

static muster_status set(mu_client *client, mu_keys keys, mu_bytes value) {
    MU_TRY(begin(client, true));
    for (size_t i = 0; i < keys.count; i++)
        mu_journal_put(journal_of(client), keys.names[i], value);
    return end(client, NULL);
}

static muster_status add(mu_client *client, const char *key, int64_t amount, int64_t *total) {
    mu_journal *journal = journal_of(client);
    MU_TRY(begin(client, true));
    return mu_journal_end(journal, mu_journal_add(journal, key, amount, total));
}

static muster_status compare_set(mu_client *client, const char *key, mu_bytes expected,
                                 mu_bytes desired, mu_buffer *value) {
    MU_TRY(begin(client, true));
    mu_bytes current = value_of(client, key);
    if (mu_bytes_equal(current, expected)) {
        mu_journal_put(journal_of(client), key, desired);
        current = desired;
    } else if (!current.data) {
        current = expected;
    }
    mu_buffer_append(value, current.data, current.length);
    return end(client, value);
}

static muster_status remove_key(mu_client *client, const char *key) {
    MU_TRY(begin(client, true));
    if (value_of(client, key).data)
        mu_journal_put_removal(journal_of(client), key);
    return end(client, NULL);
}

static muster_status check(mu_client *client, mu_keys keys, bool *present) {
    MU_TRY(begin(client, false));
    for (size_t i = 0; i < keys.count; i++)
        present[i] = value_of(client, keys.names[i]).data != NULL;
    return end(client, NULL);
}

/* Shared file systems do not report other machines' writes, so this polls. */
static muster_status wait_for(mu_client *client, mu_keys keys, int64_t until) {
    mu_wait_limit limit = {.deadline = until, .cancel_fd = client->limit.cancel_fd};
    size_t found = 0;
    for (int64_t since = mu_now();;) {
        MU_TRY(begin(client, false));
        while (found < keys.count && value_of(client, keys.names[found]).data)
            found++;
        MU_TRY(end(client, NULL));
        if (found == keys.count)
            return MUSTER_OK;
        MU_TRY(mu_wait_limit_pause(limit, since));
    }
}

static muster_status get(mu_client *client, mu_keys keys, mu_buffer *values) {
    MU_TRY(begin(client, false));
    for (size_t i = 0; i < keys.count; i++)
        mu_put_string(values, value_of(client, keys.names[i]));
    return end(client, values);
}

static void close_client(mu_client *client) {
    mu_journal_close(journal_of(client));
    free(MU_CONTAINER(client, file_client, base));
}

muster_status mu_file_client_open(const mu_endpoint *endpoint, mu_wait_limit limit,
                                  mu_client **opened) {
    static const mu_client_calls calls = {set,   add,      compare_set, remove_key,
                                          check, wait_for, get,         close_client};
    file_client *file = malloc(sizeof *file);
    if (!file)
        return mu_out_of_memory();
    file->base = (mu_client){.calls = &calls, .limit = limit, .label = endpoint->label, .fd = -1};
    muster_status status = mu_journal_open(&file->journal, endpoint);
    if (status == MUSTER_OK)
        *opened = &file->base;
    else
        close_client(&file->base);
    return status;
}
