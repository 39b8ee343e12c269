#include "host/ucx/limits.h"

#include "base/error.h"
#include "base/thread.h"

#include <limits.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* A worker over TCP keeps 4 and its thread 3; starting opens a few more for a moment. */
enum { DESCRIPTORS_TO_START = 16, DESCRIPTORS_FOR_CONNECTION = 2, SPARE_DESCRIPTORS = 2 };
/* The libraries, and the stack and the 64 MiB malloc arena of UCX's thread, come on top of a
 * worker's buffers. */
#define BYTES_FOR_WORKER (64 * MU_MIB)
#define BYTES_FOR_CONTEXT (BYTES_FOR_WORKER + 128 * MU_MIB)

static rlim_t limit_of(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

/* Opens none, as the program may need them meanwhile. The highest are the likeliest to be free. */
static bool has_free_descriptors(int limit, int wanted) {
    struct pollfd batch[64];
    for (int next = limit; next > 0 && wanted > 0;) {
        int count = MU_MIN(next, (int)MU_LENGTH(batch));
        for (int i = 0; i < count; i++)
            batch[i] = (struct pollfd){.fd = --next};
        if (poll(batch, count, 0) < 0)
            return true;
        for (int i = 0; i < count; i++)
            wanted -= batch[i].revents == POLLNVAL;
    }
    return wanted <= 0;
}

static muster_status check_descriptors(int wanted, const char *purpose) {
    int limit = (int)MU_MIN(limit_of(RLIMIT_NOFILE), INT_MAX);
    if (has_free_descriptors(limit, wanted))
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_SYSTEM,
                    "UCX needs %d free file descriptors to %s, and the limit of %d leaves fewer; "
                    "raise it with ulimit -n",
                    wanted, purpose, limit);
}

static muster_status check_address_space(size_t bytes) {
    if (limit_of(RLIMIT_AS) == RLIM_INFINITY && limit_of(RLIMIT_DATA) == RLIM_INFINITY)
        return MUSTER_OK;
    void *trial = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (trial == MAP_FAILED)
        return mu_error(MUSTER_ERR_SYSTEM,
                        "UCX needs %zu MiB of free address space to start, and the limit leaves "
                        "less; raise it with ulimit -v or ulimit -d",
                        bytes / MU_MIB);
    munmap(trial, bytes);
    return MUSTER_OK;
}

static void *do_nothing(void *arg) {
    return arg;
}

static muster_status check_thread(void) {
    mu_thread trial;
    if (!mu_thread_try_start(&trial, "muster-trial", do_nothing, NULL))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "UCX needs a thread, and none can be started");
    mu_thread_join(&trial);
    return MUSTER_OK;
}

muster_status mu_ucx_check_room_for_context(void) {
    MU_TRY(check_descriptors(DESCRIPTORS_TO_START, "start"));
    MU_TRY(check_address_space(BYTES_FOR_CONTEXT));
    return check_thread();
}

muster_status mu_ucx_check_room_for_worker(void) {
    MU_TRY(check_descriptors(DESCRIPTORS_TO_START, "start"));
    return check_address_space(BYTES_FOR_WORKER);
}

muster_status mu_ucx_check_room_for_connections(int count) {
    return check_descriptors(SPARE_DESCRIPTORS + count * DESCRIPTORS_FOR_CONNECTION, "connect");
}
