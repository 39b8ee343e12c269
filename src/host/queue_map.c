#include "host/queue_map.h"

#include "base/hash.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 16 };

void mu_queue_map_free(mu_queue_map *map) {
    free(map->table);
    *map = (mu_queue_map){0};
}

/* Two rounds, as keys often differ only in their high bits, or by a large power of two. */
static size_t home_of(const mu_queue_map *map, uint64_t key) {
    return mu_hash_word(mu_hash_word(0, key), 0) & (map->capacity - 1);
}

/* The key's queue, or the free place where it belongs. */
static mu_keyed_queue *probe(const mu_queue_map *map, uint64_t key) {
    size_t index = home_of(map, key);
    while (map->table[index].first && map->table[index].key != key)
        index = (index + 1) & (map->capacity - 1);
    return &map->table[index];
}

mu_keyed_queue *mu_queue_map_search(const mu_queue_map *map, uint64_t key) {
    mu_keyed_queue *queue = probe(map, key);
    return queue->first ? queue : NULL;
}

static bool grow(mu_queue_map *map) {
    mu_keyed_queue *old = map->table;
    size_t old_capacity = map->capacity;
    size_t capacity = MU_MAX(2 * old_capacity, FIRST_CAPACITY);
    mu_keyed_queue *table = calloc(capacity, sizeof *table);
    if (!table)
        return false;
    map->table = table;
    map->capacity = capacity;
    for (size_t index = 0; index < old_capacity; index++) {
        if (old[index].first)
            *probe(map, old[index].key) = old[index];
    }
    free(old);
    return true;
}

bool mu_queue_map_insert(mu_queue_map *map, uint64_t key, mu_list *node) {
    mu_keyed_queue *queue = mu_queue_map_find(map, key);
    if (queue) {
        mu_list_append(queue->first, node);
        return true;
    }
    if (2 * (map->count + 1) > map->capacity && !grow(map))
        return false;
    mu_list_init(node);
    *probe(map, key) = (mu_keyed_queue){key, node};
    map->count++;
    return true;
}

/* A search stops at a free place, so the queues that were pushed past this one move back. */
void mu_queue_map_erase(mu_queue_map *map, mu_keyed_queue *queue) {
    size_t mask = map->capacity - 1;
    size_t hole = queue - map->table;
    for (size_t next = (hole + 1) & mask; map->table[next].first; next = (next + 1) & mask) {
        size_t pushed_by = (next - home_of(map, map->table[next].key)) & mask;
        if (pushed_by >= ((next - hole) & mask)) {
            map->table[hole] = map->table[next];
            hole = next;
        }
    }
    map->table[hole].first = NULL;
    map->count--;
}

static void drain_queue(mu_list *first, mu_list *all) {
    for (mu_list *node = first, *next; node; node = next == first ? NULL : next) {
        next = node->next;
        mu_list_append(all, node);
    }
}

void mu_queue_map_drain(mu_queue_map *map, mu_list *all) {
    drain_queue(map->lone.first, all);
    for (size_t index = 0; index < map->capacity; index++)
        drain_queue(map->table[index].first, all);
    mu_queue_map_free(map);
}
