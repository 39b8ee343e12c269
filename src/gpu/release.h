/* A failed group's streams. */
#ifndef MU_GPU_RELEASE_H
#define MU_GPU_RELEASE_H

#include "gpu/backend.h"

/* With the lock, as the group fails: sets `first_spoilt`. */
void mu_gpu_note_spoilt(mu_gpu *gpu);

#endif
