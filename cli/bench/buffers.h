/* One rank's buffers: laid out for a case, filled, and verified. */
#ifndef CLI_BENCH_BUFFERS_H
#define CLI_BENCH_BUFFERS_H

#include "bench/pattern.h"

typedef struct bench_buffer {
    void *allocation;
    unsigned char *host; /* the allocation's first whole page */
    void *device;        /* NULL on the CPU */
    size_t bytes;        /* 0 if this rank has no use for it */
    size_t capacity;
} bench_buffer;

/* Starts zeroed. The memory is kept from case to case, since faulting it in is slow. */
typedef struct bench_buffers {
    const bench_library *heap; /* whose shared heap to use; NULL: malloc */
    bench_buffer in;
    bench_buffer out;
    size_t *counts;
    size_t total_bytes; /* the case's size after rounding; the same on all ranks */
    bench_call call;
    bench_tile operands; /* of a call in place */
} bench_buffers;

/* Whether this rank makes calls: in a transfer only two do. */
bool bench_takes_part(const bench_job *job, const bench_case *what);
/* Sizes the buffers, fills the input and describes the call. */
bench_status bench_buffers_prepare(bench_buffers *buffers, bench_job *job, const bench_case *what);
/* Fills the output with bytes that no right result has. */
bench_status bench_buffers_spoil(bench_buffers *buffers, bench_job *job);
/* Stores to each cache line of the input, and leaves it with the values that it began with. */
void bench_buffers_rewrite(bench_buffers *buffers, const bench_case *what);
/* Loads from each cache line of the output. */
void bench_buffers_read(const bench_buffers *buffers);
/* BENCH_WRONG unless every element of the output is right. */
bench_status bench_buffers_verify(bench_buffers *buffers, bench_job *job, const bench_case *what);
void bench_buffers_free(bench_buffers *buffers);

#endif
