/* Copies between users' buffers and shared memory. */
#ifndef MU_HOST_SHM_COPY_H
#define MU_HOST_SHM_COPY_H

#include "base/compiler.h"
#include "host/reduce/reduce.h"
#include "host/reduce/xeon.h"

#include <string.h>

/* An output this large has left the cache before anybody reads it. Storing it past the cache saves
 * reading each line first. */
#define MU_STREAMING_BYTES (8 * MU_MIB)
#define MU_SMALLEST_CLAIMED ((size_t)4 * MU_CACHE_LINE)
#define MU_SMALLEST_STREAMED (2 * MU_KIB)

/* How data is best handed to a reader. Between cores that share a cache it is through that cache.
 * Between chiplets, streaming it through main memory is twice as fast, since no line has to be
 * fetched back from the reader first. Schedulers and hypervisors move ranks, and hide where to, so
 * the writer times both ways now and then. Zero is a valid start. */
typedef struct mu_handover {
    int writes_to_trial;
    int votes; /* for streaming, if above 0 */
    bool streaming_first;
} mu_handover;

static inline bool mu_handover_streams(const mu_handover *handover) {
    return handover->votes > 0;
}

static inline void mu_copy_through_cache(void *to, const void *from, size_t bytes) {
    if (bytes >= MU_SMALLEST_CLAIMED && mu_is_xeon())
        mu_xeon_copy(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

void mu_copy_in_large(mu_handover *handover, char *to, const char *from, size_t bytes);

/* In these the pointers may be NULL if there is nothing to copy. */
static inline void mu_copy_in(mu_handover *handover, void *to, const void *from, size_t bytes) {
    if (bytes >= MU_SMALLEST_STREAMED)
        mu_copy_in_large(handover, to, from, bytes);
    else if (bytes > 0)
        mu_copy_through_cache(to, from, bytes);
}

static inline void mu_copy_out(void *to, const void *from, size_t bytes, bool streaming) {
    if (bytes > 0 && streaming)
        mu_copy_streaming(to, from, bytes);
    else if (bytes > 0)
        memcpy(to, from, bytes);
}

#endif
