/* Entries of one size, sorted by the uint64_t key that each starts with. Inserting or removing one
 * moves the others, so a pointer to an entry lasts only until then. */
#ifndef MU_CONTROL_MAP_H
#define MU_CONTROL_MAP_H

#include "base/buffer.h"

#include <stdint.h>

typedef struct mu_map {
    mu_buffer bytes;
    size_t entry_size;
    size_t count;
} mu_map;

#define MU_MAP_OF(type) ((mu_map){.entry_size = sizeof(type)})

static inline void *mu_map_at(const mu_map *map, size_t index) {
    return map->bytes.data + index * map->entry_size;
}

/* These give NULL if there is no such entry. */
void *mu_map_find(const mu_map *map, uint64_t key);
/* The first with that key or a higher one. It serves loops whose body changes the map. */
void *mu_map_from(const mu_map *map, uint64_t key);
/* The entry with that key, added as zeros if need be. NULL when out of memory. */
void *mu_map_insert(mu_map *map, uint64_t key);
void mu_map_remove(mu_map *map, uint64_t key);
void mu_map_free(mu_map *map);

#endif
