/* The few calls of the CUDA driver that a benchmark makes itself. The driver is opened at run time.
 */
#ifndef CLI_BENCH_CUDA_H
#define CLI_BENCH_CUDA_H

#include "bench/library.h"

bench_status bench_cuda_device_count(bench_job *job, int *count);
/* Makes the device's primary context current, and gives the job its stream and scratch memory. */
bench_status bench_cuda_open(bench_job *job, int ordinal);
void bench_cuda_close(bench_job *job);

bench_status bench_cuda_alloc(bench_job *job, size_t bytes, void **memory);
void bench_cuda_free(void *memory);
/* Counts what all processes hold on the device. */
bench_status bench_cuda_used_bytes(bench_job *job, size_t *bytes);
/* Both return when the data has arrived. */
bench_status bench_cuda_upload(bench_job *job, void *device, const void *host, size_t bytes);
bench_status bench_cuda_download(bench_job *job, void *host, const void *device, size_t bytes);

/* Puts a copy on the job's stream. */
bench_status bench_cuda_copy(bench_job *job, void *to, const void *from, size_t bytes);
/* Waits until the job's stream is empty. */
bench_status bench_cuda_wait(bench_job *job);
bench_status bench_cuda_is_idle(bench_job *job, bool *idle);

/* A graph of what is put on the job's stream between the two, ready to run. */
bench_status bench_cuda_begin_capture(bench_job *job);
bench_status bench_cuda_end_capture(bench_job *job, void **graph);
bench_status bench_cuda_replay(bench_job *job, void *graph);
/* NULL is allowed. */
void bench_cuda_destroy_graph(void *graph);

#endif
