#include "host/arrival.h"

#include <stdlib.h>

#define SMALLEST_PAYLOAD ((size_t)32)

void mu_arrivals_init(mu_arrivals *arrivals) {
    mu_list_init(&arrivals->all);
    for (int size_class = 0; size_class < MU_ARRIVAL_CLASSES; size_class++)
        mu_list_init(&arrivals->spare[size_class]);
}

static void free_list(mu_list *list) {
    MU_LIST_EACH(node, list) {
        free(MU_CONTAINER(node, mu_arrival, from_all));
    }
}

void mu_arrivals_free(mu_arrivals *arrivals) {
    free_list(&arrivals->all);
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
        mu_arrival *arrival = MU_CONTAINER(spare->previous, mu_arrival, from_all);
        mu_list_remove(&arrival->from_all);
        return arrival;
    }
    mu_arrival *arrival = malloc(sizeof *arrival + (SMALLEST_PAYLOAD << size_class));
    if (arrival)
        arrival->size_class = size_class;
    return arrival;
}

mu_arrival *mu_arrivals_keep(mu_arrivals *arrivals, mu_list *queue, const mu_frame *frame,
                             const void *payload) {
    size_t bytes = frame->type == MU_FRAME_EAGER ? frame->size : 0;
    mu_arrival *arrival = allocate(arrivals, bytes);
    if (!arrival)
        return NULL;
    arrival->frame = *frame;
    if (bytes > 0)
        memcpy(arrival->payload, payload, bytes);
    mu_list_append(queue, &arrival->from_peer);
    mu_list_append(&arrivals->all, &arrival->from_all);
    return arrival;
}

void mu_arrivals_discard(mu_arrivals *arrivals, mu_arrival *arrival) {
    mu_list_remove(&arrival->from_peer);
    mu_list_remove(&arrival->from_all);
    mu_list_append(&arrivals->spare[arrival->size_class], &arrival->from_all);
}
