/* The fields of an operation that belong to the GPU backend. They start as zero. */
#ifndef MU_OP_DEVICE_PART_H
#define MU_OP_DEVICE_PART_H

#include "base/list.h"

typedef struct mu_device_part {
    mu_list link;
} mu_device_part;

#endif
