/* What the host tells the reduction kernel. */
#ifndef MU_GPU_IPC_KERNEL_ARGUMENTS_H
#define MU_GPU_IPC_KERNEL_ARGUMENTS_H

#include "muster.h"

#include <stdbool.h>

#define MU_KERNEL_NAME "muster_reduce_kernel"
enum { MU_KERNEL_MOST_SOURCES = 32, MU_KERNEL_WIDE_BYTES = 16 };

typedef struct mu_kernel_arguments {
    const char *sources[MU_KERNEL_MOST_SOURCES]; /* two or more, folded left to right */
    char *out;                                   /* may be one of them */
    size_t count;
    size_t wide_units;   /* of MU_KERNEL_WIDE_BYTES each, at the start */
    size_t first_single; /* the elements from here on are taken one by one */
    int source_count;
    int element_size;
    int dtype;
    int op;
} mu_kernel_arguments;

/* What gradients are reduced with. */
static inline bool mu_kernel_has_wide_form(const mu_kernel_arguments *arguments) {
    int dtype = arguments->dtype;
    return (dtype == MUSTER_F32 || dtype == MUSTER_F16 || dtype == MUSTER_BF16) &&
           (arguments->op == MUSTER_SUM || arguments->op == MUSTER_AVG);
}

#endif
