/* Device memory without the CUDA toolkit: the driver is opened at run time. A failure ends the
 * program. Code that is built with nvcc would call cudaMalloc and cudaMemcpy instead. */
#ifndef EXAMPLES_GPU_MEMORY_H
#define EXAMPLES_GPU_MEMORY_H

#include <stddef.h>

int gpu_count(void);
void gpu_use(int ordinal);
void *gpu_allocate(size_t bytes);
void gpu_free(void *memory);
/* Both are ordered with the default stream. */
void gpu_upload(void *to, const void *from, size_t bytes);
void gpu_download(void *to, const void *from, size_t bytes);

#endif
