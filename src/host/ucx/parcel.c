#include "host/ucx/parcel.h"

#include <stdlib.h>

/* One that is too small gives way to a larger, so a steady load soon allocates nothing. */
static mu_parcel *allocate(mu_list *spare, size_t bytes) {
    if (!mu_list_empty(spare)) {
        mu_parcel *last = mu_parcel_at(spare->previous);
        mu_list_remove(&last->link);
        if (last->capacity >= bytes)
            return last;
        free(last);
    }
    mu_parcel *parcel = malloc(sizeof *parcel + bytes);
    if (parcel)
        parcel->capacity = bytes;
    return parcel;
}

mu_parcel *mu_parcel_pack(mu_list *spare, const mu_envelope *envelope, const void *payload) {
    size_t bytes = mu_frame_payload_bytes(&envelope->frame);
    mu_parcel *parcel = allocate(spare, bytes);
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
