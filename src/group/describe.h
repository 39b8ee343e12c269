/* Turns the arguments of a call into an operation, or says what is wrong with them. */
#ifndef MU_GROUP_DESCRIBE_H
#define MU_GROUP_DESCRIBE_H

#include "group/group.h"

/* Fields that the kind does not use are zero. */
typedef struct mu_arguments {
    mu_kind kind;
    muster_dtype dtype;
    muster_op op;
    int rank; /* the peer or the root */
    int tag;
    bool uneven;
    const void *in;
    void *out;
    size_t count;
    const size_t *in_counts;
    const size_t *out_counts; /* only for all_to_all_v */
    bool is_list;             /* `in` and `out` are arrays, with a block for each rank */
} mu_arguments;

#define MU_REFUSE_IF(condition, ...)                          \
    do {                                                      \
        if (MU_UNLIKELY(condition))                           \
            return mu_error(MUSTER_ERR_INVALID, __VA_ARGS__); \
    } while (0)

/* On success the caller owns op->in_starts. */
muster_status mu_describe(muster_group *group, const mu_arguments *arguments,
                          const muster_call *call, mu_op *op);
/* For a list, once the counts are known. */
muster_status mu_read_block_lists(const mu_arguments *arguments, mu_op *op);
/* For a group that checks. */
muster_status mu_refuse_nan(muster_group *group, const mu_op *op);

#endif
