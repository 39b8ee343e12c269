/* An all-reduce whose result shows that a group works. */
#ifndef TESTS_COLLECTIVES_SUMS_H
#define TESTS_COLLECTIVES_SUMS_H

#include "support/job.h"

#include <stdlib.h>

static inline void check_sum(muster_group *group, size_t count) {
    uint32_t rank = muster_group_rank(group), size = muster_group_size(group);
    uint32_t *data = test_alloc(count * sizeof *data);
    for (size_t i = 0; i < count; i++)
        data[i] = i + rank;
    CHECK_OK(muster_all_reduce(group, data, data, count, MUSTER_U32, MUSTER_SUM, NULL));
    for (size_t i = 0; i < count; i++) {
        if (data[i] != (uint32_t)i * size + size * (size - 1) / 2)
            FAIL("element %zu of %zu is %u", i, count, data[i]);
    }
    free(data);
}

#endif
