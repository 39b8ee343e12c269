/* The pretended GPU: one thread that works through the commands of all streams. */
#ifndef TESTS_GPU_STAND_IN_CUDA_DEVICE_H
#define TESTS_GPU_STAND_IN_CUDA_DEVICE_H

#include "base/list.h"
#include "stand_in/exports.h"

enum {
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
    UNKNOWN = 999
};
enum { MOST_BRANCHES = 32, ANY_DEVICE = -1 };

/* A point in a stream. */
typedef struct marker {
    int references;
    bool reached;
} marker;

typedef struct command {
    mu_list link;
    enum { SIGNAL, AWAIT, COPY, WRITE_WORD, AWAIT_WORD, KERNEL, FREE, DROP_GRAPH } kind;
    uint64_t number;
    marker *point;
    int branch;      /* in a graph */
    int point_index; /* likewise */
    void *to;
    const void *from;
    size_t size; /* or a word's value */
    bool (*step)(void *);
    void (*release)(void *);
    int device; /* these four are a kernel's */
    int blocks;
    int sms; /* that it holds */
    bool begun;
} command;

/* How much of each branch of a capture lies behind a point. */
typedef struct history {
    int work[MOST_BRANCHES];
} history;

struct mu_stream {
    mu_list link;
    mu_list commands;
    int device;    /* ANY_DEVICE unless a program made it */
    bool blocking; /* the default stream's copies wait for it */
    bool destroyed;
    mu_cuda_graph *graph; /* that it is being captured into */
    int branch;
    history past;
};

struct mu_event {
    int device;
    marker *point;
    uint64_t capture_id; /* 0 unless it was last recorded in a capture */
    int point_index;
    history past;
};

/* Everything below is called with the lock, which also runs the commands. */
void device_lock(void);
/* The same for a call of the driver's, which may have to wait for another. */
void device_enter(void);
/* Returns `result`. */
int device_unlock(int result);
/* Drops the lock until some command has ended. */
void device_wait(void);
mu_stream *device_add_stream(bool blocking);
/* Once its commands are over. */
void device_remove_stream(mu_stream *stream);
mu_stream *device_resolve(mu_stream *stream);
static inline bool stream_is_on(const mu_stream *stream, int device) {
    return stream->device == ANY_DEVICE || stream->device == device;
}
/* Queues a copy of the command, or captures it. */
void device_queue(mu_stream *stream, command next);
/* Waits for what is on the stream; with NULL, on all blocking streams or on all. */
void device_await(const mu_stream *stream, bool blocking_only);
/* Waits for all streams, as freeing does. */
void device_quiesce(void);
marker *marker_hold(marker *point);
void marker_drop(marker *point);

void capture_add(mu_stream *stream, command *next);
void capture_record(mu_event *event, mu_stream *stream);
int capture_wait(mu_stream *stream, const mu_event *event);
uint64_t capture_id(const mu_stream *stream);
/* For calls that are forbidden during a capture unless the thread has relaxed. */
int capture_check_safe(void);
void graph_drop(mu_cuda_graph *graph);
void graph_own(mu_cuda_graph *graph, void (*release)(void *), void *arg);

/* Memory that the driver knows. */
typedef struct allocation {
    mu_list link;
    enum { ON_DEVICE, POOLED, PINNED, REGISTERED, IMPORTED, CHUNK } kind;
    char *data;
    size_t bytes;
    uint64_t id;
    int device;
    int fd;          /* -1 unless other processes can map it */
    char *host_data; /* registered memory has another address on the host */
    int opens;       /* these two are an import's */
    mu_ipc_handle handle;
    const struct reservation *reservation; /* these two are a chunk's */
    struct chunk *chunk;
} allocation;

typedef struct chunk {
    int references; /* handles and mappings; 0: free */
    int fd;
    bool is_exportable;
    bool is_foreign;
} chunk;

typedef struct reservation {
    mu_list link;
    char *data;
    size_t bytes;
} reservation;

extern mu_list allocations;

allocation *memory_add(int kind, char *data, size_t bytes);
void memory_forget(allocation *block);
/* NULL unless one allocation holds the whole range, or chunks of one reservation do. */
allocation *memory_find(const void *data, size_t bytes);
void memory_free(void *data);

/* Starts a call that needs a context, and takes the lock. */
#define BEGIN_CALL()                  \
    do {                              \
        if (stand_in_device() < 0)    \
            return INVALID_CONTEXT;   \
        if (stand_in_fails(__func__)) \
            return UNKNOWN;           \
        device_enter();               \
    } while (0)

/* Ends a call that gives something back: it does so even when it reports a failure. */
#define RELEASED() (stand_in_fails(__func__) ? UNKNOWN : MU_CUDA_SUCCESS)

#endif
