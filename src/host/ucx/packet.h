/* A frame on its way between machines, in storage that is recycled. */
#ifndef MU_HOST_UCX_PACKET_H
#define MU_HOST_UCX_PACKET_H

#include "host/wire.h"

#define MU_LARGEST_PAYLOAD (64 * MU_KIB)

typedef struct mu_envelope {
    mu_frame frame;
    uint32_t number; /* counts the frames from one rank to another, and wraps */
    int32_t sender;
} mu_envelope;

typedef struct mu_packet {
    mu_list link;
    int size_class;
    /* While UCX works on it. */
    struct mu_ucx_peer *peer;
    void *request;
    mu_message *message; /* if it stands for a large message instead of a frame */
    bool receives;

    mu_envelope envelope;
    char payload[];
} mu_packet;

static inline mu_packet *mu_packet_at(mu_list *node) {
    return MU_CONTAINER(node, mu_packet, link);
}

enum { MU_PACKET_CLASSES = 11 };

/* Spare packets, in sizes that double up to the largest payload. */
typedef struct mu_packet_pool {
    mu_list spare[MU_PACKET_CLASSES];
} mu_packet_pool;

void mu_packet_pool_init(mu_packet_pool *pool);
void mu_packet_pool_free(mu_packet_pool *pool);
/* A copy; NULL when out of memory. */
mu_packet *mu_packet_pack(mu_packet_pool *pool, const mu_envelope *envelope, const void *payload);

static inline void mu_packet_recycle(mu_packet_pool *pool, mu_packet *packet) {
    mu_list_append(&pool->spare[packet->size_class], &packet->link);
}

void mu_packets_free(mu_list *packets);

#endif
