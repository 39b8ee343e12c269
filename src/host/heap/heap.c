#include "host/heap/heap.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/socket.h"
#include "base/thread.h"
#include "host/heap/buddy.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

/* Every peer spends this much of its addresses on the heap. */
#define LARGEST_HEAP ((size_t)1 << 40)
/* MADV_POPULATE_WRITE, which older headers lack. */
enum { POPULATE = 23 };

mu_heap_extent mu_heap;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct state {
    int memory;
    size_t page;
    size_t used; /* all allocations so far have ended below this */
    mu_buddy buddy;

    int sharers;
    int listener;
    int stop_fd;
    mu_invitation invitation;
    mu_thread server;
} state;

static size_t tree_bytes(void) {
    return (size_t)2 << state.buddy.order;
}

/* ---- Forking ---- */

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

/* The child keeps a view that it can write without harm to the parent, and starts a heap of its own
 * if it needs one. */
static void part_from_parent(void) {
    if (mu_heap.bytes > 0) {
        if (state.used > 0 &&
            mmap(mu_heap.base, state.used, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, state.memory, 0) == MAP_FAILED)
            mprotect(mu_heap.base, state.used, PROT_READ);
        munmap(mu_heap.base + state.used, mu_heap.bytes - state.used);
        munmap(state.buddy.nodes, tree_bytes());
        close(state.memory);
    }
    mu_heap.bytes = 0;
    state = (struct state){0};
    drop_lock();
}

static void guard_forks(void) {
    mu_fd_guard_forks();
    pthread_atfork(take_lock, drop_lock, part_from_parent);
}

/* ---- Allocating ---- */

/* Twice the machine's memory, as runs are rounded up to powers of two; less under a limit. */
static size_t choose_size(void) {
    struct sysinfo machine = {0};
    struct rlimit addresses = {0};
    struct rlimit files = {0};
    sysinfo(&machine);
    getrlimit(RLIMIT_AS, &addresses);
    getrlimit(RLIMIT_FSIZE, &files);
    size_t size = LARGEST_HEAP;
    while (size > state.page && (size / 4 >= machine.totalram * machine.mem_unit ||
                                 size > addresses.rlim_cur / 4 || size > files.rlim_cur))
        size /= 2;
    return size;
}

static muster_status map_heap(int memory, size_t size) {
    state.buddy.order = __builtin_ctzll(size / state.page);
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, memory, 0);
    void *nodes = mmap(NULL, tree_bytes(), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    /* Unlike muster's other descriptors this one is not closed on fork, since the child needs it.
     */
    state.memory =
        base == MAP_FAILED || nodes == MAP_FAILED ? -1 : fcntl(memory, F_DUPFD_CLOEXEC, 0);
    if (state.memory < 0) {
        muster_status status =
            mu_error_errno(MUSTER_ERR_SYSTEM, "cannot map a heap of %zu bytes", size);
        munmap(base, size);
        munmap(nodes, tree_bytes());
        return status;
    }
    madvise(base, size, MADV_DONTDUMP); /* a core dump would fault it all in */
    madvise(base, size, MADV_HUGEPAGE);
    state.buddy.nodes = nodes;
    mu_heap.base = base;
    mu_heap.bytes = size;
    return MUSTER_OK;
}

static muster_status create_heap(void) {
    int memory = -1;
    state.page = (size_t)sysconf(_SC_PAGESIZE);
    size_t size = choose_size();
    muster_status status = mu_memfd_create(size, &memory);
    if (status == MUSTER_OK)
        status = map_heap(memory, size);
    mu_fd_close(&memory);
    return status;
}

static muster_status take_pages(size_t bytes, char **data) {
    size_t first = 0;
    if (mu_heap.bytes == 0)
        MU_TRY(create_heap());
    if (bytes > mu_heap.bytes / 2 ||
        !mu_buddy_take(&state.buddy, (bytes + state.page - 1) / state.page, &first))
        return mu_error(MUSTER_ERR_SYSTEM,
                        "cannot allocate %zu bytes: the heap, of %zu, has no such room", bytes,
                        (size_t)mu_heap.bytes);
    *data = mu_heap.base + first * state.page;
    state.used = MU_MAX(state.used, (first + mu_buddy_length(&state.buddy, first)) * state.page);
    return MUSTER_OK;
}

muster_status mu_heap_allocate(size_t bytes, void **data) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char *start = NULL;
    pthread_once(&once, guard_forks);
    take_lock();
    muster_status status = take_pages(bytes, &start);
    drop_lock();
    MU_TRY(status);
    /* Now, so that a shortage is an error here and not SIGBUS later. Old kernels cannot. */
    if (madvise(start, bytes, POPULATE) != 0 && errno != EINVAL) {
        mu_heap_free(start);
        return mu_error(MUSTER_ERR_SYSTEM, "cannot allocate %zu bytes: out of memory", bytes);
    }
    *data = start;
    return MUSTER_OK;
}

size_t mu_heap_reach(const void *data) {
    uint64_t offset = mu_heap_offset(data, 1);
    if (offset == MU_NOT_IN_HEAP || offset % state.page != 0)
        return 0;
    take_lock();
    size_t pages = mu_buddy_length(&state.buddy, offset / state.page);
    drop_lock();
    return pages * state.page;
}

void mu_heap_free(void *data) {
    size_t first = mu_heap_offset(data, 1) / state.page;
    madvise(data, mu_heap_reach(data), MADV_REMOVE);
    take_lock();
    mu_buddy_give_back(&state.buddy, first);
    drop_lock();
}

/* ---- Sharing ---- */

/* If it ends early, for want of descriptors, later peers go on staging. */
static void *serve(void *unused) {
    (void)unused;
    mu_handout_serve(state.listener, state.memory, &state.invitation, INT_MAX, state.stop_fd);
    return NULL;
}

static void stop_server(void) {
    if (state.server.started)
        mu_event_signal(state.stop_fd);
    mu_thread_join(&state.server);
    mu_fd_close(&state.listener);
    mu_fd_close(&state.stop_fd);
}

static muster_status start_server(void) {
    state.listener = -1;
    state.stop_fd = mu_event_open();
    if (state.stop_fd < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create an eventfd");
    MU_TRY(mu_handout_listen(&state.invitation, &state.listener));
    return mu_thread_start(&state.server, "muster-heap", serve, NULL);
}

muster_status mu_heap_begin_sharing(mu_invitation *invitation) {
    take_lock();
    muster_status status = state.sharers > 0 ? MUSTER_OK : start_server();
    if (status == MUSTER_OK)
        state.sharers++;
    else
        stop_server();
    *invitation = state.invitation;
    drop_lock();
    return status;
}

void mu_heap_end_sharing(void) {
    take_lock();
    if (--state.sharers == 0)
        stop_server();
    drop_lock();
}
