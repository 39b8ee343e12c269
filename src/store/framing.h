/* Finds where a request ends, as its bytes trickle in. */
#ifndef MU_STORE_FRAMING_H
#define MU_STORE_FRAMING_H

#include "store/protocol.h"

#define MU_STORE_LONGEST_REQUEST (64 * MU_MIB)

/* Zero before each request. It remembers its progress, so that a long list is scanned once. */
typedef struct mu_scan {
    size_t length; /* as far as is known */
    size_t string_count;
    size_t strings_seen;
} mu_scan;

typedef enum mu_framing { MU_REQUEST_PARTIAL, MU_REQUEST_WHOLE, MU_REQUEST_BAD } mu_framing;

/* `input` starts with the request's opcode. */
mu_framing mu_scan_request(mu_scan *scan, mu_bytes input);

#endif
