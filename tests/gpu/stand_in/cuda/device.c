#include "stand_in/cuda/device.h"

#include "base/clock.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define SHORTEST_NAP_NS (20 * MU_US)
#define LONGEST_NAP_NS MU_MS

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queued = PTHREAD_COND_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;
static mu_list streams = {&streams, &streams};
static mu_stream *default_stream;
static uint64_t commands_queued;
static uint64_t commands_ended;
static bool running;
static bool one_queue;
static bool is_serial;
static int quiescing;
static bool met_unreached_event;

void device_lock(void) {
    pthread_mutex_lock(&lock);
}

int device_unlock(int result) {
    pthread_mutex_unlock(&lock);
    return result;
}

void device_wait(void) {
    pthread_cond_wait(&ended, &lock);
}

void device_enter(void) {
    device_lock();
    while (is_serial && quiescing > 0)
        device_wait();
}

marker *marker_hold(marker *point) {
    point->references++;
    return point;
}

void marker_drop(marker *point) {
    if (point && --point->references == 0)
        free(point);
}

static bool run_kernel(command *kernel) {
    static int busy_sms[STAND_IN_MOST_DEVICES];
    if (!kernel->begun) {
        kernel->begun = true;
        stand_in.blocks += kernel->blocks;
        stand_in.most_blocks = MU_MAX(stand_in.most_blocks, stand_in.blocks);
    }
    int *busy = &busy_sms[kernel->device];
    int taken = MU_MIN(kernel->blocks - kernel->sms, STAND_IN_SMS - *busy);
    *busy += taken;
    kernel->sms += taken;
    if (kernel->sms == 0 || !kernel->step(kernel->to))
        return false;
    *busy -= kernel->sms;
    stand_in.blocks -= kernel->blocks;
    return true;
}

/* Returns whether the command is over. */
static bool execute(command *next) {
    switch (next->kind) {
    case SIGNAL:
        return next->point->reached = true;
    case AWAIT:
        met_unreached_event |= !next->point->reached;
        return next->point->reached;
    case COPY:
        memmove(next->to, next->from, next->size);
        return true;
    case WRITE_WORD:
        if (!memory_find(next->to, sizeof(uint32_t)))
            stand_in_die("a stream writes a word that is not pinned");
        *(_Atomic uint32_t *)next->to = (uint32_t)next->size;
        return true;
    case AWAIT_WORD:
        if (!memory_find(next->to, sizeof(uint32_t)))
            stand_in_die("a stream waits for a word that is not pinned");
        return (int32_t)(*(_Atomic uint32_t *)next->to - (uint32_t)next->size) >= 0;
    case KERNEL:
        return run_kernel(next);
    case FREE:
        memory_free(next->to);
        return true;
    default:
        graph_drop(next->to);
        return true;
    }
}

/* The driver puts a wait for an event in the queue only with the stream's next command. */
static uint64_t first_waiting(const mu_stream *stream) {
    bool behind_wait = false;
    MU_LIST_EACH(node, &stream->commands) {
        const command *next = MU_CONTAINER(node, command, link);
        bool is_work = next->kind != SIGNAL && next->kind != FREE && node != stream->commands.next;
        if (next->kind == AWAIT)
            behind_wait |= !next->point->reached;
        else if (behind_wait || is_work)
            return next->number;
    }
    return UINT64_MAX;
}

static bool is_held_in_queue(const command *next) {
    MU_LIST_EACH(node, &streams) {
        if (first_waiting(MU_CONTAINER(node, mu_stream, link)) < next->number)
            return true;
    }
    return false;
}

static bool advance(mu_stream *stream) {
    bool moved = false;
    MU_LIST_EACH(node, &stream->commands) {
        command *next = MU_CONTAINER(node, command, link);
        if ((is_serial && next->number != commands_ended + 1) ||
            (one_queue && is_held_in_queue(next)) || !execute(next))
            break;
        commands_ended++;
        mu_list_remove(node);
        marker_drop(next->point);
        if (next->release)
            next->release(next->to);
        free(next);
        moved = true;
    }
    return moved;
}

void device_remove_stream(mu_stream *stream) {
    stream->destroyed = true;
    if (mu_list_empty(&stream->commands)) {
        mu_list_remove(&stream->link);
        free(stream); /* NOLINT(clang-analyzer-unix.Malloc): the default streams never get here */
    }
}

/* Returns whether anything is left to do. */
static bool advance_all(bool *moved) {
    bool busy = false;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a stream leaves the list before it is freed */
    MU_LIST_EACH(node, &streams) {
        mu_stream *stream = MU_CONTAINER(node, mu_stream, link);
        *moved |= advance(stream);
        busy |= !mu_list_empty(&stream->commands);
        if (stream->destroyed)
            device_remove_stream(stream);
    }
    return busy;
}

static void *run_device(void *unused) {
    device_lock();
    for (int64_t last_move = 0;;) {
        bool moved = false;
        met_unreached_event = false;
        bool busy = advance_all(&moved);
        stand_in.event_stalls += met_unreached_event && !moved;
        int64_t now = mu_read_clock(CLOCK_REALTIME);
        if (moved) {
            pthread_cond_broadcast(&ended);
            last_move = now;
        } else if (busy) {
            int64_t nap = MU_MIN(MU_MAX((now - last_move) / 16, SHORTEST_NAP_NS), LONGEST_NAP_NS);
            struct timespec until = mu_timespec(now + nap);
            pthread_cond_timedwait(&queued, &lock, &until);
        } else {
            pthread_cond_wait(&queued, &lock);
            last_move = mu_read_clock(CLOCK_REALTIME);
        }
    }
    return unused;
}

static void start_device(void) {
    pthread_t thread;
    sigset_t all;
    sigset_t previous;
    one_queue = stand_in_setting("STAND_IN_QUEUES", 0) == 1;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    if (pthread_create(&thread, NULL, run_device, NULL) != 0)
        stand_in_die("the device's thread cannot start");
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_setname_np(thread, "stand-in-gpu");
    pthread_detach(thread);
    running = true;
    is_serial = stand_in_setting("STAND_IN_SERIAL", 0);
}

mu_stream *device_add_stream(bool blocking) {
    mu_stream *stream = stand_in_alloc(sizeof *stream);
    stream->device = ANY_DEVICE;
    stream->blocking = blocking;
    mu_list_init(&stream->commands);
    mu_list_append(&streams, &stream->link);
    return stream;
}

mu_stream *device_resolve(mu_stream *stream) {
    if (stream && stream != (mu_stream *)1 && stream != MU_STREAM_PER_THREAD)
        return stream;
    if (!default_stream)
        default_stream = device_add_stream(true);
    return default_stream;
}

void device_queue(mu_stream *stream, command next) {
    command *copy = stand_in_alloc(sizeof *copy);
    *copy = next;
    stream = device_resolve(stream);
    if (stream->graph) {
        capture_add(stream, copy);
        return;
    }
    if (!running)
        start_device();
    copy->number = ++commands_queued;
    mu_list_append(&stream->commands, &copy->link);
    pthread_cond_signal(&queued);
}

static bool has_work(const mu_stream *wanted, bool blocking_only, uint64_t last) {
    MU_LIST_EACH(node, &streams) {
        const mu_stream *stream = MU_CONTAINER(node, mu_stream, link);
        bool counts = wanted ? stream == wanted : stream->blocking || !blocking_only;
        if (counts && !mu_list_empty(&stream->commands) &&
            MU_CONTAINER(stream->commands.next, command, link)->number <= last)
            return true;
    }
    return false;
}

void device_await(const mu_stream *stream, bool blocking_only) {
    for (uint64_t last = commands_queued; has_work(stream, blocking_only, last);)
        device_wait();
}

void stand_in_use_queue(void) {
    device_lock();
    mu_stream *stream = device_add_stream(false);
    device_queue(stream,
                 (command){.kind = SIGNAL, .point = marker_hold(stand_in_alloc(sizeof(marker)))});
    device_await(stream, false);
    device_remove_stream(stream);
    device_unlock(0);
}

void device_quiesce(void) {
    quiescing++;
    device_await(NULL, false);
    quiescing--;
    pthread_cond_broadcast(&ended);
}

void stand_in_drain(void) {
    device_lock();
    device_await(NULL, false);
    device_unlock(0);
}
