/* The wire between ranks on one machine, oneself included: a channel for each direction of each
 * pair, with one writer and one reader. A large message streams through it in chunks, so that the
 * sender's copy overlaps the receiver's. */
#ifndef MU_HOST_SHM_CHANNELS_H
#define MU_HOST_SHM_CHANNELS_H

#include "host/heap/views.h"
#include "host/match.h"

/* NULL when out of memory. Release it with free. */
mu_wire *mu_channels_create(mu_views *views, mu_match *match);

#endif
