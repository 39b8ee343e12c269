/* Words of pinned memory, which both the host and a lane's streams write and wait for. */
#ifndef MU_GPU_WORDS_H
#define MU_GPU_WORDS_H

#include "gpu/backend.h"

/* Without the lock, in the context: a word that is at first 0, unless `*word` is one already. */
muster_status mu_lane_take_word(mu_lane *lane, _Atomic uint32_t **word);
/* Without the lock, once no graph is left. */
void mu_lane_free_words(mu_lane *lane);

#endif
