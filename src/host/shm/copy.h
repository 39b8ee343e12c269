/* Copies between users' buffers and shared memory. */
#ifndef MU_HOST_SHM_COPY_H
#define MU_HOST_SHM_COPY_H

#include "base/compiler.h"
#include "host/reduce/reduce.h"

#include <string.h>

/* An output this large has left the cache before anybody reads it. Storing it past the cache saves
 * reading each line first. */
#define MU_STREAMING_BYTES (8 * MU_MIB)

/* Unlike memcpy's, the pointers may be NULL if there is nothing to copy. */
static inline void mu_copy(void *to, const void *from, size_t bytes) {
    if (bytes > 0)
        memcpy(to, from, bytes);
}

/* A piece of an output of `whole_bytes`. */
static inline void mu_copy_out(void *to, const void *from, size_t bytes, size_t whole_bytes) {
    if (whole_bytes >= MU_STREAMING_BYTES && bytes > 0)
        mu_copy_streaming(to, from, bytes);
    else
        mu_copy(to, from, bytes);
}

#endif
