/* A fast hash against accidents, and randomness for secrets. */
#ifndef MU_BASE_HASH_H
#define MU_BASE_HASH_H

#include "muster.h"

#include <stdbool.h>

static inline uint64_t mu_hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    return hash ^ (hash >> 29);
}

uint64_t mu_hash_bytes(uint64_t hash, const void *data, size_t length);
muster_status mu_random_bytes(void *data, size_t length);
/* Takes the same time wherever the two differ. */
bool mu_secrets_equal(const void *a, const void *b, size_t length);

#endif
