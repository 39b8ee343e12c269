/* Frames that came before their receive. Their storage is recycled, in sizes that double. */
#ifndef MU_HOST_ARRIVAL_H
#define MU_HOST_ARRIVAL_H

#include "host/wire.h"

typedef struct mu_arrival {
    mu_list from_peer;
    mu_list from_all;
    mu_frame frame;
    uint64_t ticket;
    int peer;
    int size_class;
    char payload[];
} mu_arrival;

enum { MU_ARRIVAL_CLASSES = 16 };

typedef struct mu_arrivals {
    mu_list all; /* in order of arrival */
    mu_list spare[MU_ARRIVAL_CLASSES];
} mu_arrivals;

void mu_arrivals_init(mu_arrivals *arrivals);
void mu_arrivals_free(mu_arrivals *arrivals);
/* Copies the frame and its payload to the end of `queue`. NULL when out of memory. */
mu_arrival *mu_arrivals_keep(mu_arrivals *arrivals, mu_list *queue, const mu_frame *frame,
                             const void *payload);
void mu_arrivals_discard(mu_arrivals *arrivals, mu_arrival *arrival);

#endif
