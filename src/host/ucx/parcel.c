#include "host/ucx/parcel.h"

#include <stdlib.h>

#define SMALLEST_PAYLOAD (MU_LARGEST_PAYLOAD >> (MU_PARCEL_CLASSES - 1))

void mu_parcel_pool_init(mu_parcel_pool *pool) {
    for (mu_list *spare = pool->spare; spare < pool->spare + MU_PARCEL_CLASSES; spare++)
        mu_list_init(spare);
}

void mu_parcel_pool_free(mu_parcel_pool *pool) {
    for (mu_list *spare = pool->spare; spare < pool->spare + MU_PARCEL_CLASSES; spare++)
        mu_parcels_free(spare);
}

static mu_parcel *allocate(mu_parcel_pool *pool, size_t bytes) {
    int size_class = 0;
    while (SMALLEST_PAYLOAD << size_class < bytes)
        size_class++;
    mu_list *last = pool->spare[size_class].previous;
    if (last != &pool->spare[size_class]) {
        mu_list_remove(last);
        return mu_parcel_at(last);
    }
    mu_parcel *parcel = malloc(sizeof *parcel + (SMALLEST_PAYLOAD << size_class));
    if (parcel)
        parcel->size_class = size_class;
    return parcel;
}

mu_parcel *mu_parcel_pack(mu_parcel_pool *pool, const mu_envelope *envelope, const void *payload) {
    size_t bytes = mu_frame_payload_bytes(&envelope->frame);
    mu_parcel *parcel = allocate(pool, bytes);
    if (!parcel)
        return NULL;
    parcel->envelope = *envelope;
    if (bytes > 0)
        memcpy(parcel->payload, payload, bytes);
    return parcel;
}

void mu_parcels_free(mu_list *parcels) {
    MU_LIST_EACH(node, parcels) {
        free(mu_parcel_at(node));
    }
    mu_list_init(parcels);
}
