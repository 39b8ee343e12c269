#include "store/table.h"

#include "base/hash.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* OVERHEAD stands for the allocator's headers and a share of the buckets. */
enum { FEWEST_BUCKETS = 64, OVERHEAD = 48 };

typedef struct queued {
    mu_list link;
    size_t length;
    char data[];
} queued;

static bool has_room(const mu_table *table, size_t bytes) {
    return table->bytes + bytes <= MU_TABLE_MOST_BYTES;
}

static size_t entry_cost(size_t key_length) {
    return sizeof(mu_entry) + key_length + OVERHEAD;
}

static size_t queued_cost(size_t length) {
    return sizeof(queued) + length + OVERHEAD;
}

static void copy(char *to, mu_bytes from) {
    if (from.length > 0)
        memcpy(to, from.data, from.length);
}

static mu_entry **bucket_of(const mu_table *table, uint64_t hash) {
    return &table->buckets[hash & (table->bucket_count - 1)];
}

static void link_entry(mu_table *table, mu_entry *entry) {
    mu_entry **bucket = bucket_of(table, entry->hash);
    entry->next = *bucket;
    *bucket = entry;
}

static bool grow(mu_table *table) {
    mu_table old = *table;
    size_t count = MU_MAX(2 * old.bucket_count, FEWEST_BUCKETS);
    mu_entry **buckets = calloc(count, sizeof(mu_entry *));
    if (!buckets)
        return false;
    table->buckets = buckets;
    table->bucket_count = count;
    for (mu_entry *entry = mu_table_next(&old, NULL), *next; entry; entry = next) {
        next = mu_table_next(&old, entry);
        link_entry(table, entry);
    }
    free(old.buckets);
    return true;
}

mu_entry *mu_table_next(const mu_table *table, const mu_entry *entry) {
    if (entry && entry->next)
        return entry->next;
    size_t index = entry ? (size_t)(bucket_of(table, entry->hash) - table->buckets) + 1 : 0;
    while (index < table->bucket_count && !table->buckets[index])
        index++;
    return index < table->bucket_count ? table->buckets[index] : NULL;
}

void mu_table_free(mu_table *table) {
    for (mu_entry *entry = mu_table_next(table, NULL), *next; entry; entry = next) {
        next = mu_table_next(table, entry);
        MU_LIST_EACH(node, &entry->queue)
            free(MU_CONTAINER(node, queued, link));
        free(entry->value);
        free(entry);
    }
    free(table->buckets);
    *table = (mu_table){0};
}

mu_entry *mu_table_find(const mu_table *table, mu_bytes key) {
    uint64_t hash = mu_hash_bytes(table->seed, key.data, key.length);
    mu_entry *entry = table->buckets ? *bucket_of(table, hash) : NULL;
    while (entry &&
           (entry->hash != hash || !mu_bytes_equal(key, (mu_bytes){entry->key, entry->key_length})))
        entry = entry->next;
    return entry;
}

mu_entry *mu_table_open(mu_table *table, mu_bytes key) {
    mu_entry *entry = mu_table_find(table, key);
    if (entry)
        return entry;
    if (!has_room(table, entry_cost(key.length)) ||
        (table->entry_count == table->bucket_count && !grow(table)))
        return NULL;
    entry = malloc(sizeof *entry + key.length);
    if (!entry)
        return NULL;
    *entry = (mu_entry){.hash = mu_hash_bytes(table->seed, key.data, key.length),
                        .lowest_goal = INT64_MAX,
                        .key_length = key.length};
    copy(entry->key, key);
    mu_list_init(&entry->queue);
    mu_list_init(&entry->waiters);
    mu_list_init(&entry->barrier);
    link_entry(table, entry);
    table->entry_count++;
    table->bytes += entry_cost(key.length);
    return entry;
}

void mu_table_prune(mu_table *table, mu_entry *entry) {
    if (entry->value || entry->queue_length > 0 || !mu_list_empty(&entry->waiters) ||
        !mu_list_empty(&entry->barrier))
        return;
    mu_entry **link = bucket_of(table, entry->hash);
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    table->entry_count--;
    table->bytes -= entry_cost(entry->key_length);
    free(entry);
}

mu_bytes mu_table_get(const mu_table *table, mu_bytes key) {
    const mu_entry *entry = mu_table_find(table, key);
    return entry ? (mu_bytes){entry->value, entry->value_length} : (mu_bytes){0};
}

static mu_entry *store(mu_table *table, mu_bytes key, mu_bytes value, bool append) {
    mu_entry *entry = mu_table_open(table, key);
    if (!entry)
        return NULL;
    size_t kept = append ? entry->value_length : 0;
    size_t length = kept + value.length;
    bool fits = length <= MU_STORE_LONGEST_VALUE && has_room(table, length - entry->value_length);
    char *data = fits ? realloc(entry->value, length + 1) : NULL;
    if (!data) {
        mu_table_prune(table, entry);
        return NULL;
    }
    copy(data + kept, value);
    data[length] = '\0'; /* for strtoll */
    table->value_count += !entry->value;
    table->bytes += length - entry->value_length;
    entry->value = data;
    entry->value_length = length;
    return entry;
}

mu_entry *mu_table_set(mu_table *table, mu_bytes key, mu_bytes value) {
    return store(table, key, value, false);
}

mu_entry *mu_table_append(mu_table *table, mu_bytes key, mu_bytes value) {
    return store(table, key, value, true);
}

bool mu_table_remove(mu_table *table, mu_bytes key) {
    mu_entry *entry = mu_table_find(table, key);
    if (!entry || !entry->value)
        return false;
    free(entry->value);
    table->value_count--;
    table->bytes -= entry->value_length;
    entry->value = NULL;
    entry->value_length = 0;
    mu_table_prune(table, entry);
    return true;
}

mu_entry *mu_table_push(mu_table *table, mu_bytes key, mu_bytes value) {
    mu_entry *entry = mu_table_open(table, key);
    if (!entry)
        return NULL;
    bool fits = has_room(table, queued_cost(value.length));
    queued *item = fits ? malloc(sizeof *item + value.length) : NULL;
    if (!item) {
        mu_table_prune(table, entry);
        return NULL;
    }
    item->length = value.length;
    copy(item->data, value);
    mu_list_append(&entry->queue, &item->link);
    entry->queue_length++;
    table->bytes += queued_cost(value.length);
    return entry;
}

mu_bytes mu_entry_front(const mu_entry *entry) {
    const queued *item = MU_CONTAINER(entry->queue.next, queued, link);
    return (mu_bytes){item->data, item->length};
}

void mu_table_pop(mu_table *table, mu_entry *entry) {
    queued *item = MU_CONTAINER(entry->queue.next, queued, link);
    mu_list_remove(&item->link);
    entry->queue_length--;
    table->bytes -= queued_cost(item->length);
    free(item);
    mu_table_prune(table, entry);
}

bool mu_table_sum(const mu_table *table, mu_bytes key, int64_t amount, mu_counter *counter) {
    const char *digits = mu_table_get(table, key).data;
    int64_t current = 0;
    if (digits) {
        char *end = NULL;
        errno = 0;
        current = strtoll(digits, &end, 10);
        if (errno || end == digits) /* as in PyTorch, anything may follow the number */
            return false;
    }
    if (__builtin_add_overflow(current, amount, &counter->total))
        return false;
    snprintf(counter->digits, sizeof counter->digits, "%" PRId64, counter->total);
    return true;
}

bool mu_table_matches(const mu_table *table, mu_bytes key, mu_bytes expected) {
    return mu_bytes_equal(mu_table_get(table, key), expected);
}
