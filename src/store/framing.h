/* Finds where a request ends, as its bytes trickle in. */
#ifndef MU_STORE_FRAMING_H
#define MU_STORE_FRAMING_H

#include "store/protocol.h"

#define MU_STORE_LONGEST_REQUEST (64 * MU_MIB)

/* Zero before each request. It remembers its progress, so that a long list is scanned once. */
typedef struct mu_frame {
    size_t length; /* as far as is known */
    size_t string_count;
    size_t strings_seen;
} mu_frame;

typedef enum mu_framing { MU_FRAME_PARTIAL, MU_FRAME_WHOLE, MU_FRAME_BAD } mu_framing;

/* `input` starts with the request's opcode. */
mu_framing mu_frame_scan(mu_frame *frame, mu_bytes input);

#endif
