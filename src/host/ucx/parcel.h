/* A frame on its way between machines, in storage that is recycled. */
#ifndef MU_HOST_UCX_PARCEL_H
#define MU_HOST_UCX_PARCEL_H

#include "host/wire.h"

#define MU_LARGEST_PAYLOAD (64 * MU_KIB)

typedef struct mu_envelope {
    mu_frame frame;
    uint32_t number; /* counts the frames from one rank to another, and wraps */
    int32_t sender;
} mu_envelope;

typedef struct mu_parcel {
    mu_list link;
    int size_class;
    /* While UCX works on it. */
    struct mu_ucx_peer *peer;
    void *request;
    mu_message *message; /* if it stands for a large message instead of a frame */
    bool receives;

    mu_envelope envelope;
    char payload[];
} mu_parcel;

static inline mu_parcel *mu_parcel_at(mu_list *node) {
    return MU_CONTAINER(node, mu_parcel, link);
}

static inline size_t mu_frame_payload_bytes(const mu_frame *frame) {
    return frame->type == MU_FRAME_EAGER ? frame->size : 0;
}

enum { MU_PARCEL_CLASSES = 11 };

/* Spare parcels, in sizes that double up to the largest payload. */
typedef struct mu_parcel_pool {
    mu_list spare[MU_PARCEL_CLASSES];
} mu_parcel_pool;

void mu_parcel_pool_init(mu_parcel_pool *pool);
void mu_parcel_pool_free(mu_parcel_pool *pool);
/* A copy; NULL when out of memory. */
mu_parcel *mu_parcel_pack(mu_parcel_pool *pool, const mu_envelope *envelope, const void *payload);

static inline void mu_parcel_recycle(mu_parcel_pool *pool, mu_parcel *parcel) {
    mu_list_append(&pool->spare[parcel->size_class], &parcel->link);
}

void mu_parcels_free(mu_list *parcels);

#endif
