/* Reads the structs that programs pass, which may be older or newer than this library's. */
#ifndef MU_GROUP_OPTIONS_H
#define MU_GROUP_OPTIONS_H

#include "group/group.h"

/* `given` may be NULL. */
muster_status mu_options_read(const muster_options *given, muster_options *options,
                              mu_traits *traits);
MU_COLD muster_status mu_call_convert(const muster_call *given, muster_call *call);

static inline muster_status mu_call_read(const muster_call *given, muster_call *call) {
    if (MU_UNLIKELY(given && given->size != sizeof *given))
        return mu_call_convert(given, call);
    *call = given ? *given : (muster_call){0};
    return MUSTER_OK;
}

#endif
