/* The fields of an operation that belong to the GPU backend. They start as zero. */
#ifndef MU_OP_DEVICE_PART_H
#define MU_OP_DEVICE_PART_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct mu_device_part {
    uint64_t order; /* its place among the device calls of all the process's groups */
    bool in_stream; /* MUSTER_IN_STREAM */
    bool captured;
    bool is_queued; /* on its caller's stream, where work may be queued behind it */
    bool factor_is_on_device;
    union {
        uint64_t bits; /* of one element */
        const void *address;
    } factor;
    /* Of muster_all_to_all_list: how many elements each rank's block lies after `in`, and then the
     * same for `out`. They are in the allocation of `in_starts`. */
    size_t *places;
    /* NULL again once the task is back in its pool. A coalesced list has one, in the parent; a
     * batch has one in each child. */
    struct mu_task *task;
    /* Until it is launched: the batch's next transfer on this lane, which shares the launch. */
    struct muster_work *follower;
} mu_device_part;

#endif
