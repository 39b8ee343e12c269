/* The keys and values of a store, in memory. */
#ifndef MU_STORE_TABLE_H
#define MU_STORE_TABLE_H

#include "base/list.h"
#include "store/protocol.h"

/* For keys, values, queues and their bookkeeping together. */
#define MU_TABLE_MOST_BYTES (1024 * MU_MIB)

/* It exists while it has a value, a queue or a waiter. */
typedef struct mu_entry {
    struct mu_entry *next;
    uint64_t hash;
    char *value; /* NULL: absent */
    size_t value_length;
    mu_list queue;
    size_t queue_length;
    mu_list waiters;     /* for the key to appear */
    mu_list barrier;     /* for the counter to reach a goal */
    int64_t lowest_goal; /* no goal in `barrier` is lower */
    size_t key_length;
    char key[];
} mu_entry;

/* Zero is empty. */
typedef struct mu_table {
    mu_entry **buckets;
    size_t bucket_count;
    size_t entry_count;
    size_t value_count;
    size_t bytes;
    uint64_t seed;
} mu_table;

void mu_table_free(mu_table *table);
mu_entry *mu_table_find(const mu_table *table, mu_bytes key);
/* The entry after `entry` in no particular order, or the first after NULL. */
mu_entry *mu_table_next(const mu_table *table, const mu_entry *entry);
/* `data` is NULL if the key is absent. */
mu_bytes mu_table_get(const mu_table *table, mu_bytes key);
bool mu_table_remove(mu_table *table, mu_bytes key);
/* Frees the entry if nothing keeps it. */
void mu_table_prune(mu_table *table, mu_entry *entry);

/* These give NULL, and change nothing, when there is no room. */
mu_entry *mu_table_open(mu_table *table, mu_bytes key);
mu_entry *mu_table_set(mu_table *table, mu_bytes key, mu_bytes value);
mu_entry *mu_table_append(mu_table *table, mu_bytes key, mu_bytes value);
mu_entry *mu_table_push(mu_table *table, mu_bytes key, mu_bytes value);

/* For a queue that is not empty. */
mu_bytes mu_entry_front(const mu_entry *entry);
void mu_table_pop(mu_table *table, mu_entry *entry);

typedef struct mu_counter {
    int64_t total;
    char digits[24];
} mu_counter;

/* Works out, but does not store, the key's decimal value plus `amount`. False if the value is no
 * number or the sum overflows. */
bool mu_table_sum(const mu_table *table, mu_bytes key, int64_t amount, mu_counter *counter);
/* Whether a compare-and-set that expects this goes ahead. */
bool mu_table_matches(const mu_table *table, mu_bytes key, mu_bytes expected);

#endif
