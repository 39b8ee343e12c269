/* Reads the structs that programs pass, which may be older or newer than this library's. */
#ifndef MU_GROUP_OPTIONS_H
#define MU_GROUP_OPTIONS_H

#include "group/group.h"

/* What open and join start from. */
typedef struct mu_origin {
    mu_traits traits;
    mu_place place;
    mu_rendezvous *rendezvous; /* to be released */
} mu_origin;

/* `given` may be NULL. Sets `*group` to NULL. */
muster_status mu_options_read(const muster_options *given, bool joiner, muster_group **group,
                              mu_origin *origin);
MU_COLD muster_status mu_call_convert(const muster_call *given, muster_call *call);

static inline muster_status mu_call_read(const muster_call *given, muster_call *call) {
    enum { FIRST_SIZE = offsetof(muster_call, envelope) }; /* of programs built for 0.1.0 */
    *call = (muster_call){0};
    if (given && given->size == sizeof *given)
        *call = *given;
    else if (given && given->size == FIRST_SIZE)
        memcpy(call, given, FIRST_SIZE);
    else if (given)
        return mu_call_convert(given, call);
    return MUSTER_OK;
}

#endif
