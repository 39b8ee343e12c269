/* The kernel's entry, in the little of CUDA that clang knows without a toolkit. */
#include "gpu/ipc/kernel/reduce.h"

extern "C" __attribute__((global)) void muster_reduce_kernel(const mu_kernel_arguments arguments) {
    size_t block_size = __nvvm_read_ptx_sreg_ntid_x();
    mu_kernel_thread(&arguments,
                     __nvvm_read_ptx_sreg_ctaid_x() * block_size + __nvvm_read_ptx_sreg_tid_x(),
                     __nvvm_read_ptx_sreg_nctaid_x() * block_size);
}
