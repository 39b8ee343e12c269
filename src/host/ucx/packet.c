#include "host/ucx/packet.h"

#include <stdlib.h>

#define SMALLEST_PAYLOAD (MU_LARGEST_PAYLOAD >> (MU_PACKET_CLASSES - 1))

void mu_packet_pool_init(mu_packet_pool *pool) {
    for (mu_list *spare = pool->spare; spare < pool->spare + MU_PACKET_CLASSES; spare++)
        mu_list_init(spare);
}

void mu_packet_pool_free(mu_packet_pool *pool) {
    for (mu_list *spare = pool->spare; spare < pool->spare + MU_PACKET_CLASSES; spare++)
        mu_packets_free(spare);
}

static mu_packet *allocate(mu_packet_pool *pool, size_t bytes) {
    int size_class = 0;
    while (SMALLEST_PAYLOAD << size_class < bytes)
        size_class++;
    mu_list *last = pool->spare[size_class].previous;
    if (last != &pool->spare[size_class]) {
        mu_list_remove(last);
        return mu_packet_at(last);
    }
    mu_packet *packet = malloc(sizeof *packet + (SMALLEST_PAYLOAD << size_class));
    if (packet)
        packet->size_class = size_class;
    return packet;
}

mu_packet *mu_packet_pack(mu_packet_pool *pool, const mu_envelope *envelope, const void *payload) {
    size_t bytes = mu_frame_payload_bytes(&envelope->frame);
    mu_packet *packet = allocate(pool, bytes);
    if (!packet)
        return NULL;
    packet->envelope = *envelope;
    if (bytes > 0)
        memcpy(packet->payload, payload, bytes);
    return packet;
}

void mu_packets_free(mu_list *packets) {
    MU_LIST_EACH(node, packets) {
        free(mu_packet_at(node));
    }
    mu_list_init(packets);
}
