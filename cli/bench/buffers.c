#include "bench/buffers.h"

#include "bench/cuda.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_BYTES = 4096, LINE_BYTES = 64, SPOILED_BYTE = 0xa5 };

static bool has(const bench_case *what, unsigned traits) {
    return what->operation->traits & traits;
}

bool bench_takes_part(const bench_job *job, const bench_case *what) {
    return what->operation->kind != BENCH_SEND || job->rank == 0 || job->rank == what->peer;
}

static void release(const bench_library *heap, bench_buffer *buffer) {
    if (buffer->allocation)
        (heap ? heap->release : free)(buffer->allocation);
    bench_cuda_free(buffer->device);
    *buffer = (bench_buffer){0};
}

static bench_status allocate(const bench_library *heap, bench_buffer *buffer, bench_job *job,
                             size_t bytes) {
    if (heap)
        BENCH_TRY(heap->allocate(job, bytes + PAGE_BYTES, &buffer->allocation));
    else
        buffer->allocation = malloc(bytes + PAGE_BYTES);
    if (!buffer->allocation)
        return bench_error(job, BENCH_FAILED, "no memory for a buffer of %zu bytes", bytes);
    buffer->host =
        (unsigned char *)buffer->allocation + -(uintptr_t)buffer->allocation % PAGE_BYTES;
    return BENCH_OK;
}

static bench_status reserve(const bench_library *heap, bench_buffer *buffer, bench_job *job,
                            size_t bytes) {
    if (bytes >= buffer->capacity) {
        size_t capacity = (bytes / PAGE_BYTES + 1) * PAGE_BYTES;
        release(heap, buffer);
        BENCH_TRY(allocate(heap, buffer, job, capacity));
        if (job->stream)
            BENCH_TRY(bench_cuda_alloc(job, capacity, &buffer->device));
        buffer->capacity = capacity;
    }
    buffer->bytes = bytes;
    return BENCH_OK;
}

static void *address(const bench_buffer *buffer) {
    return buffer->device ? buffer->device : buffer->host;
}

static bench_status upload(const bench_buffer *buffer, bench_job *job) {
    if (!buffer->device || !buffer->bytes)
        return BENCH_OK;
    return bench_cuda_upload(job, buffer->device, buffer->host, buffer->bytes);
}

/* A size too small for whole elements is rounded up, so that only size 0 is empty. */
static size_t block_count(const bench_job *job, const bench_case *what) {
    if (what->bytes == 0 || what->operation->kind == BENCH_BARRIER)
        return 0;
    size_t blocks = has(what, BENCH_IN_BLOCKS | BENCH_OUT_BLOCKS) ? job->size : 1;
    size_t count = what->bytes / muster_dtype_size(what->dtype) / blocks;
    return count ? count : 1;
}

/* Uneven blocks are in turn a half larger and a half smaller. An all-to-all's depend on the sum of
 * the two ranks, so a rank gets from each peer as much as it gives. */
static size_t count_for(const bench_job *job, const bench_case *what, int rank) {
    size_t count = block_count(job, what);
    int place = what->operation->kind == BENCH_ALL_TO_ALL ? (rank + job->rank) % job->size : rank;
    if (!has(what, BENCH_UNEVEN) || (place ^ 1) >= job->size)
        return count;
    return place % 2 ? count - count / 2 : count + count / 2;
}

static bench_status lay_out(bench_buffers *buffers, bench_job *job, const bench_case *what) {
    free(buffers->counts);
    buffers->counts = calloc(job->size, sizeof *buffers->counts);
    if (!buffers->counts)
        return bench_error(job, BENCH_FAILED, "no memory for the counts of %d ranks", job->size);
    for (int rank = 0; rank < job->size; rank++)
        buffers->counts[rank] = count_for(job, what, rank);
    size_t width = muster_dtype_size(what->dtype);
    size_t own = buffers->counts[job->rank] * width;
    size_t all = block_count(job, what) * job->size * width;
    buffers->total_bytes = has(what, BENCH_IN_BLOCKS | BENCH_OUT_BLOCKS) ? all : own;

    bool is_root = job->rank == 0;
    bool gives = bench_takes_part(job, what) && (is_root || !has(what, BENCH_FROM_ROOT));
    bool gets = bench_takes_part(job, what) && (is_root || !has(what, BENCH_TO_ROOT));
    if (is_root && has(what, BENCH_FROM_ROOT) && !has(what, BENCH_IN_BLOCKS))
        gets = false;
    if (what->in_place)
        gives = false;
    BENCH_TRY(reserve(buffers->heap, &buffers->in, job,
                      gives * (has(what, BENCH_IN_BLOCKS) ? all : own)));
    return reserve(buffers->heap, &buffers->out, job,
                   gets * (has(what, BENCH_OUT_BLOCKS) ? all : own));
}

static void fill(bench_buffers *buffers, const bench_job *job, const bench_case *what) {
    bool blocks = has(what, BENCH_IN_BLOCKS);
    unsigned char *at = buffers->in.host;
    for (int block = 0; block < (blocks ? job->size : 1); block++) {
        bench_tile tile;
        size_t count = buffers->counts[blocks ? block : job->rank];
        bench_tile_make(&tile, what, job->size, job->rank, block);
        bench_tile_fill(&tile, at, count);
        at += count * tile.element_size;
    }
}

bench_status bench_buffers_prepare(bench_buffers *buffers, bench_job *job, const bench_case *what) {
    BENCH_TRY(lay_out(buffers, job, what));
    if (buffers->in.bytes)
        fill(buffers, job, what);
    if (what->in_place)
        bench_tile_make(&buffers->operands, what, job->size, job->rank, 0);
    bench_kind kind = what->operation->kind;
    buffers->call = (bench_call){
        .kind = kind,
        .in = address(what->in_place ? &buffers->out : &buffers->in),
        .out = address(kind == BENCH_BROADCAST && job->rank == 0 ? &buffers->in : &buffers->out),
        .count = block_count(job, what),
        .counts = has(what, BENCH_UNEVEN) ? buffers->counts : NULL,
        .dtype = what->dtype,
        .op = what->op,
        .peer = kind == BENCH_SEND && job->rank == 0 ? what->peer : 0,
        .style = what->style,
    };
    return upload(&buffers->in, job);
}

bench_status bench_buffers_spoil(bench_buffers *buffers, bench_job *job) {
    memset(buffers->out.host, SPOILED_BYTE, buffers->out.bytes);
    return upload(&buffers->out, job);
}

void bench_buffers_rewrite(bench_buffers *buffers, const bench_case *what) {
    if (what->in_place)
        bench_tile_fill(&buffers->operands, buffers->out.host, buffers->call.count);
    volatile unsigned char *data = buffers->in.host;
    for (size_t at = 0, end = buffers->in.bytes; at < end; at += LINE_BYTES)
        data[at] = data[at];
}

void bench_buffers_read(const bench_buffers *buffers) {
    const volatile unsigned char *data = buffers->out.host;
    for (size_t at = 0, end = buffers->out.bytes; at < end; at += LINE_BYTES)
        (void)data[at];
}

static bench_status verify_block(const bench_buffers *buffers, bench_job *job,
                                 const bench_case *what, int source, size_t first, size_t count) {
    bench_tile tile;
    bench_tile_make(&tile, what, job->size, source, has(what, BENCH_IN_BLOCKS) ? job->rank : 0);
    size_t width = tile.element_size;
    size_t wrong = bench_tile_check(&tile, buffers->out.host + first * width, count);
    if (wrong == count)
        return BENCH_OK;
    return bench_error(
        job, BENCH_WRONG,
        "%s of %zu bytes gave rank %d wrong data: %s element %zu is 0x%" PRIx64 ", not 0x%" PRIx64,
        what->operation->name, buffers->total_bytes, job->rank, muster_dtype_name(what->dtype),
        first + wrong, bench_element(buffers->out.host, width, first + wrong),
        bench_element(tile.bytes, width, wrong % BENCH_TILE_ELEMENTS));
}

bench_status bench_buffers_verify(bench_buffers *buffers, bench_job *job, const bench_case *what) {
    const bench_buffer *out = &buffers->out;
    if (!out->bytes)
        return BENCH_OK;
    if (out->device)
        BENCH_TRY(bench_cuda_download(job, out->host, out->device, out->bytes));
    if (!has(what, BENCH_OUT_BLOCKS)) {
        int source = has(what, BENCH_REDUCES) ? BENCH_ALL_RANKS : buffers->call.peer;
        return verify_block(buffers, job, what, source, 0, buffers->counts[job->rank]);
    }
    size_t first = 0;
    for (int source = 0; source < job->size; source++) {
        BENCH_TRY(verify_block(buffers, job, what, source, first, buffers->counts[source]));
        first += buffers->counts[source];
    }
    return BENCH_OK;
}

void bench_buffers_free(bench_buffers *buffers) {
    release(buffers->heap, &buffers->in);
    release(buffers->heap, &buffers->out);
    free(buffers->counts);
    buffers->counts = NULL;
}
