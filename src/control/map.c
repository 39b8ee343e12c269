#include "control/map.h"

#include <string.h>

static uint64_t key_at(const mu_map *map, size_t index) {
    return *(const uint64_t *)mu_map_at(map, index);
}

static size_t place_of(const mu_map *map, uint64_t key) {
    size_t low = 0;
    size_t high = map->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (key_at(map, middle) < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void *mu_map_from(const mu_map *map, uint64_t key) {
    size_t place = place_of(map, key);
    return place < map->count ? mu_map_at(map, place) : NULL;
}

void *mu_map_find(const mu_map *map, uint64_t key) {
    uint64_t *entry = mu_map_from(map, key);
    return entry && *entry == key ? entry : NULL;
}

void *mu_map_insert(mu_map *map, uint64_t key) {
    size_t place = place_of(map, key);
    if (place < map->count && key_at(map, place) == key)
        return mu_map_at(map, place);
    if (!mu_buffer_reserve(&map->bytes, map->entry_size)) {
        map->bytes.failed = false;
        return NULL;
    }
    char *entry = mu_map_at(map, place);
    memmove(entry + map->entry_size, entry, (map->count++ - place) * map->entry_size);
    memset(entry, 0, map->entry_size);
    memcpy(entry, &key, sizeof key);
    map->bytes.length += map->entry_size;
    return entry;
}

void mu_map_remove(mu_map *map, uint64_t key) {
    char *entry = mu_map_find(map, key);
    if (!entry)
        return;
    map->count--;
    map->bytes.length -= map->entry_size;
    memmove(entry, entry + map->entry_size, map->bytes.data + map->bytes.length - entry);
}

void mu_map_free(mu_map *map) {
    mu_buffer_free(&map->bytes);
    map->count = 0;
}
