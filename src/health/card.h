/* How a rank introduces itself to the others. */
#ifndef MU_HEALTH_CARD_H
#define MU_HEALTH_CARD_H

#include "base/settings.h"
#include "base/socket.h"

#define MU_SECRET_SIZE 16

typedef struct mu_card {
    mu_address address; /* where it accepts control links */
    int32_t pid;
    uint64_t machine; /* equal for ranks that can share memory */
    uint8_t secret[MU_SECRET_SIZE];
    char host[40];
} mu_card;

/* A listening socket and the card that leads to it. It opens before its group exists, since a
 * child's ranks swap cards to learn who is in it. */
typedef struct mu_door {
    int listener;
    mu_card card;
} mu_door;

/* On a free port of `address`. */
muster_status mu_door_open(mu_door *door, mu_address address, const mu_settings *settings);
void mu_door_close(mu_door *door);
/* Whether the door is open, though its group may not exist yet. */
bool mu_card_is_open(const mu_card *card);
/* Whether another process still listens at the door that the card leads to. */
bool mu_card_is_held_elsewhere(const void *card);

#endif
