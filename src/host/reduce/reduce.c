#include "host/reduce/float_mode.h"
#include "host/reduce/kernels.h"
#include "host/reduce/xeon.h"

#include <stdatomic.h>

/* From here on it pays to take the first bytes apart, so that no store straddles two lines. */
#define ALIGNING_PAYS 2048

static MU_COLD const mu_kernel_set *choose_kernels(void) {
    const mu_kernel_set *set = mu_kernels_avx512();
    set = set ? set : mu_kernels_avx2();
    return set ? set : mu_kernels_portable();
}

const mu_kernel_set *mu_kernels_best(void) {
    static const mu_kernel_set *_Atomic best;
    const mu_kernel_set *set = atomic_load_explicit(&best, memory_order_relaxed);
    if (MU_UNLIKELY(!set))
        best = set = choose_kernels();
    return set;
}

mu_reducer *mu_reducer_for(muster_dtype dtype, muster_op op) {
    if ((unsigned)dtype >= MU_DTYPE_COUNT || (unsigned)op >= MU_OP_COUNT)
        return NULL;
    if (MU_UNLIKELY(mu_dtype_is_located(dtype)))
        return mu_located_reducer(dtype, op);
    return mu_kernels_best()->reducers[dtype][op];
}

static size_t bytes_to_next_line(const void *address) {
    return -(uintptr_t)address % MU_CACHE_LINE;
}

/* Streaming stores are not ordered by the release that publishes them. */
static void fence_streaming_stores(void) {
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
}

void mu_copy_streaming(void *to, const void *from, size_t bytes) {
    if (bytes == 0)
        return;
    size_t head = MU_MIN(bytes, bytes_to_next_line(to));
    size_t tail = bytes - (bytes - head) % MU_CACHE_LINE;
    memcpy(to, from, head);
    if (mu_is_xeon())
        head += mu_xeon_stream_pages((char *)to + head, (const char *)from + head, tail - head);
    mu_kernels_best()->stream_lines((char *)to + head, (const char *)from + head, tail - head);
    memcpy((char *)to + tail, (const char *)from + tail, bytes - tail);
    fence_streaming_stores();
}

static __attribute__((noinline)) void fold_long(const mu_reduction *reduction,
                                                const mu_kernel *kernel, size_t bytes) {
    mu_reduction plan = *reduction;
    size_t head = bytes_to_next_line(plan.out);
    if (bytes < ALIGNING_PAYS || (head & (kernel->element_size - 1))) {
        head = 0;
        plan.streaming = false;
    }
    size_t tail = bytes - (bytes - head) % MU_REDUCE_BLOCK;
    if (head > 0)
        kernel->edge(&plan, 0, head);
    for (size_t at = head; (at = kernel->blocks(&plan, at, tail)) < tail;) {
        size_t past_nan = MU_MIN(at + MU_REDUCE_BLOCK, tail);
        kernel->edge(&plan, at, past_nan);
        at = past_nan;
    }
    if (tail < bytes)
        kernel->edge(&plan, tail, bytes);
    if (plan.streaming)
        fence_streaming_stores();
}

void mu_reduction_copy(const mu_reduction *reduction, size_t bytes) {
    if (bytes > 0 && reduction->copy)
        memcpy(reduction->copy, reduction->sources[0], bytes);
    if (bytes == 0 || reduction->out == reduction->sources[0])
        return;
    if (reduction->streaming)
        mu_copy_streaming(reduction->out, reduction->sources[0], bytes);
    else
        memcpy(reduction->out, reduction->sources[0], bytes);
}

void mu_kernel_run(const mu_reduction *reduction, const mu_kernel *kernel) {
    size_t bytes = reduction->count * kernel->element_size;
    if (MU_UNLIKELY(mu_reduction_is_lone(reduction)) && kernel->copies_lone_source) {
        mu_reduction_copy(reduction, bytes);
        return;
    }
    uint64_t mode = mu_float_mode_enter();
    if (bytes < MU_REDUCE_BLOCK)
        kernel->edge(reduction, 0, bytes);
    else
        fold_long(reduction, kernel, bytes);
    mu_float_mode_leave(mode);
}
