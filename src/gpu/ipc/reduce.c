/* Loading and launching the reduction kernel. */
#include "gpu/ipc/state.h"

enum { THREADS_PER_BLOCK = 256, MOST_BLOCKS = 1 << 20 };

/* The driver compiles it for whatever GPU there is, and caches the result. */
static const char ptx[] =
#include "gpu/ipc/kernel/reduce.ptx.inc"
    ;

static muster_status load(mu_ipc *ipc) {
    MU_TRY(MU_CUDA(ipc->cuda, cuModuleLoadData, &ipc->module, ptx));
    return MU_CUDA(ipc->cuda, cuModuleGetFunction, &ipc->kernel, ipc->module, MU_KERNEL_NAME);
}

static size_t count_wide_units(const mu_kernel_arguments *arguments) {
    uintptr_t addresses = (uintptr_t)arguments->out;
    for (int source = 0; source < arguments->source_count; source++)
        addresses |= (uintptr_t)arguments->sources[source];
    if (addresses % MU_KERNEL_WIDE_BYTES || !mu_kernel_has_wide_form(arguments))
        return 0;
    return arguments->count * mu_dtypes[arguments->dtype].size / MU_KERNEL_WIDE_BYTES;
}

muster_status mu_ipc_reduce(mu_ipc *ipc, const mu_kernel_arguments *arguments, mu_stream *stream) {
    if (!ipc->kernel)
        MU_TRY(load(ipc));
    mu_kernel_arguments complete = *arguments;
    complete.element_size = mu_dtypes[arguments->dtype].size;
    complete.wide_units = count_wide_units(arguments);
    complete.first_single = complete.wide_units * MU_KERNEL_WIDE_BYTES / complete.element_size;
    size_t threads = MU_MAX(complete.wide_units, complete.count - complete.first_single);
    size_t blocks = MU_MIN((threads - 1) / THREADS_PER_BLOCK + 1, (size_t)MOST_BLOCKS);
    return MU_CUDA(ipc->cuda, cuLaunchKernel, ipc->kernel, blocks, 1, 1, THREADS_PER_BLOCK, 1, 1, 0,
                   stream, (void *[]){&complete}, NULL);
}
