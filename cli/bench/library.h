/* What the measuring core needs of a library. muster and each of its peers fill in one table, so
 * that all of them run the same loop over the same buffers. */
#ifndef CLI_BENCH_LIBRARY_H
#define CLI_BENCH_LIBRARY_H

#include <muster.h>
#include <stdbool.h>

typedef enum bench_kind {
    BENCH_SEND,
    BENCH_RECV,
    BENCH_BARRIER,
    BENCH_BROADCAST,
    BENCH_ALL_REDUCE,
    BENCH_REDUCE,
    BENCH_REDUCE_SCATTER,
    BENCH_ALL_GATHER,
    BENCH_GATHER,
    BENCH_SCATTER,
    BENCH_ALL_TO_ALL,
    BENCH_EXCHANGE /* the same, as one batch of transfers */
} bench_kind;

/* The arguments of one call, with muster.h's meanings. A broadcast's data is `out`. */
typedef struct bench_call {
    bench_kind kind;
    void *in;
    void *out;
    size_t count;
    const size_t *counts; /* set for the forms with a count for each rank */
    muster_dtype dtype;
    muster_op op;
    int peer;  /* or the root */
    int style; /* an index into the library's styles */
} bench_call;

/* Ordered by gravity. All but BENCH_OK leave a sentence in the job's `error`. */
typedef enum bench_status { BENCH_OK, BENCH_UNSUPPORTED, BENCH_WRONG, BENCH_FAILED } bench_status;

typedef struct bench_library bench_library;

/* One rank's part in a run. */
typedef struct bench_job {
    const bench_library *library;
    const char *name;      /* tells apart the jobs of one process; may be NULL */
    const char *device;    /* "cpu", "cuda" or "cuda:N" */
    const char *gpu_lanes; /* muster's; NULL: its default */
    int64_t timeout_ms;    /* 0: the library's default */
    bool will_recover;     /* a rank is going to die */
    /* The library's `open` sets these. */
    void *state;
    int rank;
    int size;
    void *stream; /* NULL on the CPU */
    char version[64];

    void *scratch; /* device memory for bench_maximum */
    char error[1024];
    unsigned code; /* the library's own for that error, if it has one */
} bench_job;

struct bench_library {
    const char *name;
    const char *styles[4]; /* ways to make a call, the default first; NULL ends them */
    bench_status (*open)(bench_job *job);
    /* Returns when the call is done (CPU) or on the job's stream (GPU). */
    bench_status (*call)(bench_job *job, const bench_call *call);
    /* Waits for all calls and gives their verdict. May be NULL. */
    bench_status (*finish)(bench_job *job);
    /* Goes on without the last rank, which has died. May be NULL. */
    bench_status (*recover)(bench_job *job);
    /* Also after a failed open. With `failed`, the other ranks must not be left waiting. */
    void (*close)(bench_job *job, bool failed);
    /* Host memory from the library's shared heap, while the job is open. Both may be NULL. */
    bench_status (*allocate)(bench_job *job, size_t bytes, void **data);
    void (*release)(void *data);
};

/* Its state is the muster_group. */
extern const bench_library bench_muster;
/* Makes the failure of one of muster's own calls the job's error. */
bench_status bench_muster_check(bench_job *job, muster_status status);

/* Sets the job's error and returns `status`. */
bench_status bench_error(bench_job *job, bench_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool bench_is_gpu(const char *device);
bench_status bench_finish(bench_job *job);
void bench_close(bench_job *job, bool failed);

enum { BENCH_MOST_MAXIMA = 8 };
/* Replaces each value with the greatest that any rank holds, which is a barrier too. */
bench_status bench_maximum(bench_job *job, double *values, size_t count);
/* Seconds on the monotonic clock, which all processes of a machine share. */
double bench_now(void);

typedef struct bench_symbol {
    const char *name; /* NULL ends a list */
    void *slot;       /* the address of a function pointer */
} bench_symbol;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator */
#define BENCH_DECLARE_CALL(name, ...) int (*name)(__VA_ARGS__);

/* Opens a shared library for good, and fills the slots. */
bench_status bench_load(bench_job *job, const char *path, const bench_symbol *symbols);

/* Returns from the calling function unless the step succeeds. */
#define BENCH_TRY(step)                    \
    do {                                   \
        bench_status step_status = (step); \
        if (step_status != BENCH_OK)       \
            return step_status;            \
    } while (0)

#endif
