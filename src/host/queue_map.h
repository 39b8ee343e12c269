/* First-in, first-out queues, found by a key in constant time. The elements are intrusive, and a
 * queue exists only while it has some. Zero is an empty map. */
#ifndef MU_HOST_QUEUE_MAP_H
#define MU_HOST_QUEUE_MAP_H

#include "base/list.h"

#include <stdint.h>

typedef struct mu_keyed_queue {
    uint64_t key;
    mu_list *first; /* in a ring that has no head; NULL if there is no queue here */
} mu_keyed_queue;

typedef struct mu_queue_map {
    /* Most programs have one key at a time, which then needs no hashing and no allocation. */
    mu_keyed_queue lone;
    size_t count;          /* of the queues in the table */
    size_t capacity;       /* 0, or a power of two */
    mu_keyed_queue *table; /* open addressing, at most half full */
} mu_queue_map;

void mu_queue_map_free(mu_queue_map *map);
/* For the inline functions below. */
mu_keyed_queue *mu_queue_map_search(const mu_queue_map *map, uint64_t key);
bool mu_queue_map_insert(mu_queue_map *map, uint64_t key, mu_list *node);
void mu_queue_map_erase(mu_queue_map *map, mu_keyed_queue *queue);

/* NULL if nothing has this key. The queue is valid until the map changes. */
static inline mu_keyed_queue *mu_queue_map_find(mu_queue_map *map, uint64_t key) {
    if (map->lone.first && map->lone.key == key)
        return &map->lone;
    return MU_LIKELY(map->count == 0) ? NULL : mu_queue_map_search(map, key);
}

/* False when out of memory. */
static inline bool mu_queue_map_append(mu_queue_map *map, uint64_t key, mu_list *node) {
    if (MU_UNLIKELY(map->lone.first || map->count > 0))
        return mu_queue_map_insert(map, key, node);
    mu_list_init(node);
    map->lone = (mu_keyed_queue){key, node};
    return true;
}

/* `node` may be anywhere in the queue. */
static inline void mu_queue_map_remove(mu_queue_map *map, mu_keyed_queue *queue, mu_list *node) {
    if (node->next != node) {
        if (queue->first == node)
            queue->first = node->next;
        mu_list_remove(node);
    } else if (queue == &map->lone) {
        queue->first = NULL;
    } else {
        mu_queue_map_erase(map, queue);
    }
}

/* Removes the first element with this key; NULL if there is none. */
static inline mu_list *mu_queue_map_take(mu_queue_map *map, uint64_t key) {
    mu_keyed_queue *queue = mu_queue_map_find(map, key);
    mu_list *node = queue ? queue->first : NULL;
    if (node)
        mu_queue_map_remove(map, queue, node);
    return node;
}

/* Appends every element to the list `all`, and frees the map. */
void mu_queue_map_drain(mu_queue_map *map, mu_list *all);

#endif
