/* Frames that came before their receive. Their storage is recycled, in sizes that double. */
#ifndef MU_HOST_ARRIVAL_H
#define MU_HOST_ARRIVAL_H

#include "host/queue_map.h"
#include "host/wire.h"

/* What a receive and a frame must share to match, apart from the sender: a context and a tag. */
typedef uint64_t mu_match_key;

static inline mu_match_key mu_match_key_of(mu_match_context context, int32_t tag) {
    return (uint64_t)context << 32 | (uint32_t)tag;
}

static inline uint64_t mu_match_key_from(mu_match_key key, int sender) {
    _Static_assert(MU_CONTEXT_COUNT <= 4, "a context takes two bits");
    return (uint64_t)sender << 34 | key;
}

typedef struct mu_arrival {
    mu_list from_peer;
    mu_list from_any;
    mu_list in_peers_order; /* these two are for transfers alone */
    mu_list in_order;
    mu_frame frame;
    mu_match_key key;
    uint64_t ticket;
    int peer;
    int size_class;
    char payload[];
} mu_arrival;

enum { MU_ARRIVAL_CLASSES = 16 };

/* Each frame is in both maps, as a receive may name its sender or not. For one that names no tag,
 * transfers are also listed in the order in which they came. */
typedef struct mu_arrivals {
    mu_queue_map from_peer;
    mu_queue_map from_any;
    mu_queue_map peers_order; /* by sender */
    mu_list order;
    mu_list spare[MU_ARRIVAL_CLASSES];
} mu_arrivals;

/* `arrivals` starts as zero. */
void mu_arrivals_init(mu_arrivals *arrivals);
void mu_arrivals_free(mu_arrivals *arrivals);
/* Copies the frame and its payload. NULL when out of memory; only freeing may follow. */
mu_arrival *mu_arrivals_keep(mu_arrivals *arrivals, mu_match_key key, int peer,
                             const mu_frame *frame, const void *payload);

static inline bool mu_frame_fits_any_tag(const mu_frame *frame) {
    return frame->context == MU_CONTEXT_TRANSFER && !mu_tag_is_private(frame->signature.tag);
}

#define MU_ANY_TAG_KEY mu_match_key_of(MU_CONTEXT_TRANSFER, MUSTER_ANY_TAG)
mu_arrival *mu_arrivals_find_any_tag(mu_arrivals *arrivals, int peer);

/* The earliest with this key from `peer`, which may be MUSTER_ANY_RANK; else NULL. */
static inline mu_arrival *mu_arrivals_find(mu_arrivals *arrivals, mu_match_key key, int peer) {
    if (MU_UNLIKELY(key == MU_ANY_TAG_KEY))
        return mu_arrivals_find_any_tag(arrivals, peer);
    if (peer == MUSTER_ANY_RANK) {
        const mu_keyed_queue *queue = mu_queue_map_find(&arrivals->from_any, key);
        return queue ? MU_CONTAINER(queue->first, mu_arrival, from_any) : NULL;
    }
    const mu_keyed_queue *queue =
        mu_queue_map_find(&arrivals->from_peer, mu_match_key_from(key, peer));
    return queue ? MU_CONTAINER(queue->first, mu_arrival, from_peer) : NULL;
}

void mu_arrivals_discard(mu_arrivals *arrivals, mu_arrival *arrival);

#endif
