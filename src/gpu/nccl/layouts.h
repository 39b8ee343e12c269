/* The layouts that a group can have. */
#ifndef MU_GPU_NCCL_LAYOUTS_H
#define MU_GPU_NCCL_LAYOUTS_H

#include "gpu/layout.h"

extern const mu_layout mu_pair_layout;
extern const mu_layout mu_group_layout;

/* The layout of the group's other ranks if they are PyTorch's, and else NULL. */
const mu_layout *mu_torch_layout_of(const mu_ledger *ledger);

#endif
