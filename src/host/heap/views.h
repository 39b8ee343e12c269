/* A group's views of the heaps of its ranks on this machine.
 *
 * Nothing is mapped until a rank first passes memory from its heap. It then puts an invitation in
 * the group's shared memory, and each peer maps the heap when it next notices. A job on a worker
 * thread does both, so no call waits for it; until it is done, or if it fails, data is staged.
 *
 * An owner whose operation has failed may reuse its buffer while a peer still reads it. It has
 * raised the machine's flag before that, so a reader checks the flag afterwards. */
#ifndef MU_HOST_HEAP_VIEWS_H
#define MU_HOST_HEAP_VIEWS_H

#include "host/heap/heap.h"
#include "host/shm/segment.h"

typedef struct mu_view mu_view;

typedef struct mu_views {
    const mu_segment *segment;
    mu_ledger *ledger;
    _Atomic(mu_view *) *mapped; /* for each place on the machine */
    size_t smallest_lent;
    uint32_t invitations_seen;
    uint64_t reads; /* operations that have read in place */
    _Atomic bool wants_to_share;
    bool shares; /* the job's alone */
    mu_job job;
} mu_views;

muster_status mu_views_init(mu_views *views, const mu_segment *segment, mu_ledger *ledger);
/* Once nothing reads them any more. It frees them unless the job outlasts the deadline. */
void mu_views_close(mu_views *views, int64_t deadline);
/* `views` may be zero, or closed. */
void mu_views_free(mu_views *views);

/* ---- With the ledger's lock ---- */

MU_COLD void mu_views_update(mu_views *views);

/* As mu_heap_offset for a buffer that is worth lending, and sees to it that the peers will map the
 * heap. */
static inline uint64_t mu_views_offer(mu_views *views, const void *data, size_t bytes) {
    uint64_t offset = bytes < views->smallest_lent ? MU_NOT_IN_HEAP : mu_heap_offset(data, bytes);
    if (offset != MU_NOT_IN_HEAP && MU_UNLIKELY(!views->wants_to_share)) {
        views->wants_to_share = true;
        mu_views_update(views);
    }
    return offset;
}

/* Maps the heaps that have been offered since the last look. */
static inline void mu_views_look(mu_views *views) {
    if (MU_UNLIKELY(*mu_segment_invitations(views->segment) != views->invitations_seen))
        mu_views_update(views);
}

static inline bool mu_views_all_have_ours(const mu_views *views) {
    const mu_segment *segment = views->segment;
    return mu_segment_head(segment, segment->index)->heap_readers == segment->count - 1;
}

/* Those bytes of the heap of the rank at `index`; NULL if they are not mapped here. */
const char *mu_views_find(const mu_views *views, int index, uint64_t offset, size_t bytes);

/* After reading a peer's heap: whether what was read is what the peer passed. */
static inline bool mu_views_read_is_good(const mu_views *views) {
    atomic_thread_fence(memory_order_acquire);
    return *mu_segment_failed_flag(views->segment) == 0;
}

#endif
