/* How a rank introduces itself to the others. */
#ifndef MU_HEALTH_CARD_H
#define MU_HEALTH_CARD_H

#include "base/socket.h"

#define MU_SECRET_SIZE 16

typedef struct mu_card {
    mu_address address; /* where it accepts control links */
    int32_t pid;
    uint64_t machine; /* equal for ranks that can share memory */
    uint8_t secret[MU_SECRET_SIZE];
    char host[40];
} mu_card;

#endif
