/* The limit for one machine: loops over buffers that already lie in shared memory, with no checks,
 * no deadlines and no handling of a peer's death. As in muster, no rank writes another's buffers.
 */
#include "peer.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { MOST_RANKS = 256, MOST_STAGED = 4096, CHUNK = 512, SPINS_PER_YIELD = 4096 };
enum { LINE = 64, MOST_STREAMED = 256 * 1024, MOST_SWAPPED = 16384 };
/* No one way to hand data over is the fastest on every machine and at every size. Streaming goes
 * through main memory. In swapping, two ranks each write the cache lines that they last read. */
enum { STYLE_PLAIN, STYLE_STREAMING, STYLE_SWAPPING };
#define SHARE_BYTES ((size_t)1 << 36) /* of address space, for each rank */

/* Small data is copied here, so that its owner need not wait for the readers. */
typedef struct slot {
    _Alignas(128) _Atomic uint64_t step;
    size_t offset; /* of the data, from the start of the mapping */
    char tiny[48]; /* on the same cache line as the step */
    char staged[MOST_STREAMED];
} slot;

/* At the start of each rank's share. */
typedef struct header {
    slot collective[2]; /* used in turn, since a rank may be one step ahead */
    slot sent;
    float swapped[MOST_SWAPPED];
    _Alignas(128) _Atomic uint64_t received;
} header;

static bench_job meeting;
static char *base;
static size_t allocated = sizeof(header);
static uint64_t step;
static bool streams;

static header *header_of(int rank) {
    return (header *)(base + rank * SHARE_BYTES);
}

static bool is_shared(const void *data) {
    return (uintptr_t)data - (uintptr_t)base < meeting.size * SHARE_BYTES;
}

static void await(const _Atomic uint64_t *counter, uint64_t least) {
    for (unsigned spins = 1; atomic_load_explicit(counter, memory_order_acquire) < least; spins++) {
        if (spins % SPINS_PER_YIELD == 0)
            sched_yield();
    }
}

/* memcpy's string instruction is slow on lines that another core holds. */
static void copy(void *to, const void *from, size_t bytes) {
    typedef char line __attribute__((vector_size(LINE), aligned(1), may_alias));
    size_t done = 0;
    for (; done < bytes / LINE * LINE; done += LINE) {
        *(line *)((char *)to + done) = *(const line *)((const char *)from + done);
        atomic_signal_fence(memory_order_seq_cst); /* or the compiler makes it a memcpy again */
    }
    memcpy((char *)to + done, (const char *)from + done, bytes - done);
}

/* Gives how much it copied. */
static size_t stream_lines(char *to, const char *from, size_t bytes) {
    size_t done = 0;
#ifdef __SSE2__
    for (; done < bytes / LINE * LINE; done += sizeof(__m128i))
        _mm_stream_si128((void *)(to + done), _mm_loadu_si128((const void *)(from + done)));
    _mm_sfence();
#else
    (void)to, (void)from, (void)bytes;
#endif
    return done;
}

static const char *stage(slot *own, const char *data, size_t bytes) {
    if (bytes <= sizeof own->tiny)
        return memcpy(own->tiny, data, bytes);
    size_t done = streams ? stream_lines(own->staged, data, bytes) : 0;
    copy(own->staged + done, data + done, bytes - done);
    return own->staged;
}

static void publish(slot *own, uint64_t number, const char *data, size_t staged_bytes) {
    if (staged_bytes)
        data = stage(own, data, staged_bytes);
    own->offset = data - base;
    atomic_store_explicit(&own->step, number, memory_order_release);
}

/* A barrier, after which data_of() gives what each rank passed. */
static void exchange(const char *data, size_t staged_bytes) {
    step++;
    publish(&header_of(meeting.rank)->collective[step % 2], step, data, staged_bytes);
    for (int i = 1; i < meeting.size; i++)
        await(&header_of((meeting.rank + i) % meeting.size)->collective[step % 2].step, step);
}

static const char *data_of(int rank) {
    return base + header_of(rank)->collective[step % 2].offset;
}

static void send_bytes(const void *data, size_t bytes, int peer) {
    slot *own = &header_of(meeting.rank)->sent;
    uint64_t number = own->step + 1;
    await(&header_of(peer)->received, number - 1);
    publish(own, number, data, bytes <= MOST_STAGED ? bytes : 0);
    if (bytes > MOST_STAGED)
        await(&header_of(peer)->received, number);
}

static void receive_bytes(void *data, size_t bytes, int peer) {
    static uint64_t number;
    const slot *theirs = &header_of(peer)->sent;
    await(&theirs->step, ++number);
    copy(data, base + theirs->offset, bytes);
    atomic_store_explicit(&header_of(meeting.rank)->received, number, memory_order_release);
}

/* `out` may be one of the operands. Partial sums stay in the first-level cache. */
static void sum(float *out, size_t first, size_t count) {
    float partial[CHUNK];
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t length = count - done < CHUNK ? count - done : CHUNK;
        const float *left = (const float *)data_of(0) + first + done;
        for (int rank = 1; rank < meeting.size; rank++) {
            const float *right = (const float *)data_of(rank) + first + done;
            float *to = rank == meeting.size - 1 ? out + done : partial;
#pragma omp simd
            for (size_t i = 0; i < length; i++)
                to[i] = left[i] + right[i];
            left = to;
        }
    }
}

static size_t slice_start(size_t count, int rank) {
    return rank == meeting.size ? count : count * rank / meeting.size / 16 * 16;
}

static void sum_by_slices(float *out, size_t count) {
    size_t first = slice_start(count, meeting.rank);
    sum(out + first, first, slice_start(count, meeting.rank + 1) - first);
    exchange((const char *)out, 0);
    for (int i = 1; i < meeting.size; i++) {
        int rank = (meeting.rank + i) % meeting.size;
        first = slice_start(count, rank);
        copy(out + first, (const float *)data_of(rank) + first,
             (slice_start(count, rank + 1) - first) * sizeof *out);
    }
}

static void sum_by_streaming(float *out, const float *in, size_t count) {
    size_t most = MOST_STREAMED / sizeof *in;
    for (size_t done = 0; done < count; done += most) {
        size_t length = count - done < most ? count - done : most;
        exchange((const char *)(in + done), length * sizeof *in);
        sum(out + done, 0, length);
    }
}

static void sum_by_swapping(float *out, const float *in, size_t count) {
    static int swaps;
    for (size_t done = 0; done < count; done += MOST_SWAPPED) {
        size_t length = count - done < MOST_SWAPPED ? count - done : MOST_SWAPPED;
        copy(header_of(meeting.rank ^ swaps)->swapped, in + done, length * sizeof *in);
        exchange(base, 0);
        swaps ^= 1;
        const float *theirs = header_of(meeting.rank ^ swaps)->swapped;
#pragma omp simd
        for (size_t i = 0; i < length; i++)
            out[done + i] = in[done + i] + theirs[i];
    }
}

static void copy_blocks(char *out, size_t from, size_t bytes) {
    for (int i = 0; i < meeting.size; i++) {
        int rank = (meeting.rank + i) % meeting.size;
        copy(out + rank * bytes, data_of(rank) + from, bytes);
    }
}

static void run_collective(const bench_call *c, size_t bytes) {
    bool has_blocks = c->kind == BENCH_ALL_TO_ALL || c->kind == BENCH_REDUCE_SCATTER;
    bool gives = c->kind != BENCH_BROADCAST || meeting.rank == c->peer;
    size_t input_bytes = has_blocks ? bytes * meeting.size : bytes;
    bool is_staged = input_bytes <= MOST_STAGED;
    exchange(c->kind == BENCH_BROADCAST ? c->out : c->in, is_staged && gives ? input_bytes : 0);
    if (c->kind == BENCH_ALL_REDUCE && !is_staged)
        sum_by_slices(c->out, c->count);
    else if (c->kind == BENCH_ALL_REDUCE || c->kind == BENCH_REDUCE_SCATTER)
        sum(c->out, has_blocks ? c->count * meeting.rank : 0, c->count);
    else if (c->kind != BENCH_BROADCAST)
        copy_blocks(c->out, has_blocks ? bytes * meeting.rank : 0, bytes);
    else if (!gives)
        copy(c->out, data_of(c->peer), bytes);
    if (!is_staged)
        exchange(base, 0);
}

static bench_status make_call(bench_job *job, const bench_call *c) {
    size_t bytes = c->count * sizeof(float);
    if (c->kind == BENCH_BARRIER) {
        exchange(base, 0);
        return BENCH_OK;
    }
    if (peer_is_maximum(c))
        return peer_pass_on(job, &meeting, bench_muster.call(&meeting, c));
    if (!is_shared(c->out) || c->dtype != MUSTER_F32 || c->op != MUSTER_SUM || c->counts)
        return bench_error(job, BENCH_UNSUPPORTED, "it takes --heap, f32, sum and even blocks");
    if (c->kind == BENCH_REDUCE || c->kind == BENCH_GATHER || c->kind == BENCH_SCATTER)
        return bench_error(job, BENCH_UNSUPPORTED, "there is no bare loop for this operation");
    streams = c->style == STYLE_STREAMING;
    if (c->kind == BENCH_SEND)
        send_bytes(c->in, bytes, c->peer);
    else if (c->kind == BENCH_RECV)
        receive_bytes(c->out, bytes, c->peer);
    else if (c->kind == BENCH_ALL_REDUCE && streams)
        sum_by_streaming(c->out, c->in, c->count);
    else if (c->kind == BENCH_ALL_REDUCE && c->style == STYLE_SWAPPING && job->size == 2)
        sum_by_swapping(c->out, c->in, c->count);
    else
        run_collective(c, bytes);
    return BENCH_OK;
}

static bench_status allocate(bench_job *job, size_t bytes, void **data) {
    if (bytes > SHARE_BYTES - allocated)
        return bench_error(job, BENCH_FAILED, "no room for a buffer of %zu bytes", bytes);
    *data = (char *)header_of(job->rank) + allocated;
    allocated += bytes;
    return BENCH_OK;
}

/* A run replaces its buffers only with larger ones, and few times. */
static void keep(void *data) {
    (void)data;
}

static bench_status open_memory(bench_job *job) {
    BENCH_TRY(peer_meet(job, &meeting));
    if (job->size < 2 || job->size > MOST_RANKS || bench_is_gpu(job->device))
        return bench_error(job, BENCH_FAILED, "it takes 2 to %d ranks on the CPU", MOST_RANKS);
    size_t bytes = job->size * SHARE_BYTES;
    char path[64] = "";
    if (job->rank == 0) {
        int made = memfd_create("bare", 0);
        if (made < 0 || ftruncate(made, (off_t)bytes))
            return bench_error(job, BENCH_FAILED, "cannot make shared memory: %m");
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), made);
    }
    BENCH_TRY(peer_share(job, &meeting, path, sizeof path, 0));
    int fd = open(path, O_RDWR);
    base = fd < 0 ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return bench_error(job, BENCH_FAILED, "cannot map %s: %m", path);
    close(fd);
    return BENCH_OK;
}

static void close_memory(bench_job *job, bool failed) {
    (void)job;
    bench_close(&meeting, failed);
}

int main(int argc, char **argv) {
    static const bench_library library = {
        .name = "bare",
        .styles = {[STYLE_PLAIN] = "plain",
                   [STYLE_STREAMING] = "streaming",
                   [STYLE_SWAPPING] = "swapping"},
        .open = open_memory,
        .call = make_call,
        .close = close_memory,
        .allocate = allocate,
        .release = keep,
    };
    return peer_main(&library, argc, argv);
}
