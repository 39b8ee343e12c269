#include "host/arrival.h"

#include <stdlib.h>

#define SMALLEST_PAYLOAD ((size_t)32)

void mu_arrivals_init(mu_arrivals *arrivals) {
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
    size_t bytes = frame->type == MU_FRAME_EAGER ? frame->size : 0;
    mu_arrival *arrival = allocate(arrivals, bytes);
    if (!arrival)
        return NULL;
    arrival->frame = *frame;
    arrival->peer = peer;
    if (bytes > 0)
        memcpy(arrival->payload, payload, bytes);
    if (!mu_queue_map_append(&arrivals->from_peer, mu_match_key_from(key, peer),
                             &arrival->from_peer)) {
        free(arrival);
        return NULL;
    }
    return mu_queue_map_append(&arrivals->from_any, key, &arrival->from_any) ? arrival : NULL;
}

void mu_arrivals_discard(mu_arrivals *arrivals, mu_match_key key, mu_arrival *arrival) {
    /* Whichever way it was found, it is the earliest from its own sender. */
    mu_queue_map_take(&arrivals->from_peer, mu_match_key_from(key, arrival->peer));
    mu_queue_map_remove(&arrivals->from_any, mu_queue_map_find(&arrivals->from_any, key),
                        &arrival->from_any);
    mu_list_append(&arrivals->spare[arrival->size_class], &arrival->from_peer);
}
