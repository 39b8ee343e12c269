#include "host/arrival.h"

#include <stdlib.h>

#define SMALLEST_PAYLOAD ((size_t)32)

void mu_arrivals_init(mu_arrivals *arrivals) {
    mu_list_init(&arrivals->order);
    for (int size_class = 0; size_class < MU_ARRIVAL_CLASSES; size_class++)
        mu_list_init(&arrivals->spare[size_class]);
}

static void free_list(mu_list *list) {
    MU_LIST_EACH(node, list) {
        free(MU_CONTAINER(node, mu_arrival, from_peer));
    }
}

void mu_arrivals_free(mu_arrivals *arrivals) {
    mu_queue_map_drain(&arrivals->from_peer, &arrivals->spare[0]);
    mu_queue_map_free(&arrivals->from_any);
    mu_queue_map_free(&arrivals->peers_order);
    for (int size_class = 0; size_class < MU_ARRIVAL_CLASSES; size_class++)
        free_list(&arrivals->spare[size_class]);
}

static mu_arrival *allocate(mu_arrivals *arrivals, size_t bytes) {
    int size_class = 0;
    while (SMALLEST_PAYLOAD << size_class < bytes)
        size_class++;
    if (size_class >= MU_ARRIVAL_CLASSES)
        return NULL;
    mu_list *spare = &arrivals->spare[size_class];
    if (!mu_list_empty(spare)) {
        mu_arrival *arrival = MU_CONTAINER(spare->previous, mu_arrival, from_peer);
        mu_list_remove(&arrival->from_peer);
        return arrival;
    }
    mu_arrival *arrival = malloc(sizeof *arrival + (SMALLEST_PAYLOAD << size_class));
    if (arrival)
        arrival->size_class = size_class;
    return arrival;
}

mu_arrival *mu_arrivals_keep(mu_arrivals *arrivals, mu_match_key key, int peer,
                             const mu_frame *frame, const void *payload) {
    size_t bytes = mu_frame_payload_bytes(frame);
    mu_arrival *arrival = allocate(arrivals, bytes);
    if (!arrival)
        return NULL;
    arrival->frame = *frame;
    arrival->key = key;
    arrival->peer = peer;
    if (bytes > 0)
        memcpy(arrival->payload, payload, bytes);
    if (!mu_queue_map_append(&arrivals->from_peer, mu_match_key_from(key, peer),
                             &arrival->from_peer)) {
        free(arrival);
        return NULL;
    }
    if (mu_frame_fits_any_tag(frame)) {
        mu_list_append(&arrivals->order, &arrival->in_order);
        if (!mu_queue_map_append(&arrivals->peers_order, peer, &arrival->in_peers_order))
            return NULL;
    }
    return mu_queue_map_append(&arrivals->from_any, key, &arrival->from_any) ? arrival : NULL;
}

mu_arrival *mu_arrivals_find_any_tag(mu_arrivals *arrivals, int peer) {
    if (peer == MUSTER_ANY_RANK)
        return mu_list_empty(&arrivals->order)
                   ? NULL
                   : MU_CONTAINER(arrivals->order.next, mu_arrival, in_order);
    const mu_keyed_queue *queue = mu_queue_map_find(&arrivals->peers_order, peer);
    return queue ? MU_CONTAINER(queue->first, mu_arrival, in_peers_order) : NULL;
}

static void take_out(mu_queue_map *map, uint64_t key, mu_list *node) {
    mu_queue_map_remove(map, mu_queue_map_find(map, key), node);
}

void mu_arrivals_discard(mu_arrivals *arrivals, mu_arrival *arrival) {
    take_out(&arrivals->from_peer, mu_match_key_from(arrival->key, arrival->peer),
             &arrival->from_peer);
    take_out(&arrivals->from_any, arrival->key, &arrival->from_any);
    if (mu_frame_fits_any_tag(&arrival->frame)) {
        take_out(&arrivals->peers_order, arrival->peer, &arrival->in_peers_order);
        mu_list_remove(&arrival->in_order);
    }
    mu_list_append(&arrivals->spare[arrival->size_class], &arrival->from_peer);
}
