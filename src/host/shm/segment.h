/* The memory that a group's ranks on one machine share: a memfd, so it has no name, does not count
 * against /dev/shm, and goes with the last process that maps it.
 *
 * After a page of header, each rank has an area: a head, two slots for collectives, and a channel
 * from each rank. Pages exist only once touched. */
#ifndef MU_HOST_SHM_SEGMENT_H
#define MU_HOST_SHM_SEGMENT_H

#include "health/health.h"
#include "host/shm/handout.h"
#include "host/wire.h"

#include <linux/futex.h>

/* Processors fetch cache lines in pairs, so words with different writers keep this far apart. */
#define MU_APART (2 * MU_CACHE_LINE)
#define MU_MOST_LOCAL_RANKS 1024

enum { MU_ROUND_CELLS = 256, MU_ROUND_INLINE = 32, MU_CHANNEL_CELLS = 62, MU_CHANNEL_INLINE = 24 };

/* A rank's word that it has reached a round of a collective. The flag shares its line with the
 * signature and with small data, so a peer pays one cache miss for all three. */
typedef struct mu_round_cell {
    _Alignas(MU_CACHE_LINE) char payload[MU_ROUND_INLINE];
    mu_signature signature;
    _Atomic uint64_t round;
} mu_round_cell;

typedef struct mu_channel_cell {
    _Alignas(MU_CACHE_LINE) mu_frame frame;
    union {
        char payload[MU_CHANNEL_INLINE];
        int8_t place;
    };
    _Atomic uint64_t number;
} mu_channel_cell;

/* A ring of cells. It is followed in memory by a ring of bytes for the payloads that do not fit
 * them, and then by half as many bytes of shuttles; see channels.c. */
typedef struct mu_channel {
    _Alignas(MU_APART) _Atomic uint64_t cells_read;
    _Atomic uint64_t bytes_read;
    _Alignas(MU_APART) mu_channel_cell cells[MU_CHANNEL_CELLS];
} mu_channel;

typedef struct mu_area_head {
    _Alignas(MU_APART) mu_event_count wakeups;
    _Alignas(MU_APART) _Atomic uint32_t life; /* see sentinel.h */
    struct robust_list robust_link; /* for the kernel, which finds `life` at a fixed distance */
    _Alignas(MU_APART) mu_invitation heap_invitation; /* see heap/views.h */
    _Atomic bool has_heap;
    _Atomic int heap_readers; /* the peers that have mapped it */
    _Alignas(MU_APART) mu_round_cell rounds[MU_ROUND_CELLS];
} mu_area_head;

typedef struct mu_segment {
    char *base;
    size_t bytes;
    size_t area_bytes;
    size_t slot_bytes;
    size_t ring_bytes; /* a power of two */
    int count;         /* ranks on this machine */
    int index;         /* this rank's place among them */
    int *ranks;        /* the rank at each place, rising */
} mu_segment;

/* Finds this machine's ranks. The first makes the memory and hands it to the others. Blocks. */
muster_status mu_segment_join(mu_segment *segment, mu_ledger *ledger, mu_health *health);
/* The same ranks share a further piece of zeroed memory, which each of them unmaps. Blocks. */
muster_status mu_segment_share(const mu_segment *segment, mu_ledger *ledger, mu_health *health,
                               size_t bytes, void **base);
void mu_segment_free(mu_segment *segment);
/* -1 for a rank on another machine. */
int mu_segment_index_of(const mu_segment *segment, int rank);

#define MU_SEGMENT_PAGE (4 * MU_KIB)
#define MU_AREA_HEAD_BYTES (5 * MU_SEGMENT_PAGE)

static inline _Atomic uint32_t *mu_segment_failed_flag(const mu_segment *segment) {
    return (_Atomic uint32_t *)(void *)segment->base;
}

/* How many ranks have a heap to map. */
static inline _Atomic uint32_t *mu_segment_invitations(const mu_segment *segment) {
    return mu_segment_failed_flag(segment) + 1;
}

static inline char *mu_segment_area(const mu_segment *segment, int index) {
    return segment->base + MU_SEGMENT_PAGE + index * segment->area_bytes;
}

static inline mu_area_head *mu_segment_head(const mu_segment *segment, int index) {
    return (mu_area_head *)(void *)mu_segment_area(segment, index);
}

static inline char *mu_segment_slot(const mu_segment *segment, int index, uint64_t turn) {
    return mu_segment_area(segment, index) + MU_AREA_HEAD_BYTES + turn % 2 * segment->slot_bytes;
}

static inline size_t mu_segment_channel_bytes(const mu_segment *segment) {
    return sizeof(mu_channel) + segment->ring_bytes + segment->ring_bytes / 2;
}

static inline mu_channel *mu_segment_channel(const mu_segment *segment, int from, int to) {
    char *channels = mu_segment_slot(segment, to, 0) + 2 * segment->slot_bytes;
    return (mu_channel *)(void *)(channels + from * mu_segment_channel_bytes(segment));
}

#endif
