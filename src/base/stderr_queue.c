#include "base/stderr_queue.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/lock.h"
#include "base/pool.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define CAPACITY (256 * MU_KIB)
#define LONGEST_LINE (MU_ERROR_CAPACITY + 32)
#define TIME_TO_FLUSH (500 * MU_MS)

_Static_assert(LONGEST_LINE <= PIPE_BUF, "a pipe keeps a line apart from other processes' output");

static void write_lines(void *arg);

/* The counts are of bytes, and never wrap; positions in the ring are taken from them. */
static struct queue {
    mu_lock lock;
    _Atomic uint64_t queued;
    _Atomic uint64_t written;
    _Atomic uint64_t stalled_at; /* `written` + 1 when a flush last gave up */
    uint64_t dropped_lines;
    mu_event_count progress;
    mu_job writer;
} queue;

static char ring[CAPACITY];

/* A forked child leaves the queued lines to its parent. */
static void reset(void) {
    queue = (struct queue){.lock.level = MU_LOCK_LOG,
                           .writer = {.kind = MU_THREAD_LOG, .run = write_lines}};
}

static void initialise(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static bool append(const char *line, size_t length) {
    uint64_t end = queue.queued;
    if (end - queue.written + length > CAPACITY)
        return false;
    for (size_t i = 0; i < length; i++)
        ring[(end + i) % CAPACITY] = line[i];
    queue.queued = end + length;
    return true;
}

/* The notice stands where the lines are missing, so nothing is queued until it has found room. */
static bool report_dropped_lines(void) {
    char line[128];
    if (queue.dropped_lines == 0)
        return true;
    int length = snprintf(line, sizeof line,
                          "muster warning: %" PRIu64 " lines were dropped, as stderr took none\n",
                          queue.dropped_lines);
    if (!append(line, length))
        return false;
    queue.dropped_lines = 0;
    return true;
}

void mu_stderr_queue_add(const char *label, const char *text) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char line[LONGEST_LINE];
    int length = snprintf(line, sizeof line, "muster %s: %s\n", label, text);
    pthread_once(&once, initialise);
    mu_lock_take(&queue.lock);
    if (queue.dropped_lines > 0 || !append(line, length))
        queue.dropped_lines++;
    mu_lock_drop(&queue.lock);
    mu_job_schedule(&queue.writer);
}

/* Copies as many whole lines as a pipe takes in one piece, and returns their length. */
static size_t copy_next_lines(char *lines) {
    mu_lock_take(&queue.lock);
    report_dropped_lines();
    uint64_t start = queue.written;
    size_t length = MU_MIN(queue.queued - start, PIPE_BUF);
    for (size_t i = 0; i < length; i++)
        lines[i] = ring[(start + i) % CAPACITY];
    mu_lock_drop(&queue.lock);
    while (length > 0 && lines[length - 1] != '\n')
        length--;
    return length;
}

/* Not through stdio, whose lock the program's own prints would then wait for. */
static void write_all(const char *data, size_t length) {
    while (length > 0) {
        ssize_t done = write(STDERR_FILENO, data, length);
        if (done > 0) {
            data += done;
            length -= done;
        } else if (done < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (done == 0 || errno != EINTR) {
            return;
        }
    }
}

static void write_lines(void *arg) {
    (void)arg;
    char lines[PIPE_BUF];
    for (size_t length; (length = copy_next_lines(lines)) > 0;) {
        write_all(lines, length);
        queue.written += length;
        mu_event_count_notify(&queue.progress);
    }
}

__attribute__((destructor)) void mu_stderr_queue_flush(void) {
    uint64_t wanted = queue.queued;
    if (queue.written >= wanted || queue.stalled_at == queue.written + 1)
        return;
    int64_t deadline = mu_now() + TIME_TO_FLUSH;
    mu_job_schedule(&queue.writer); /* in case no thread could be started before */
    for (;;) {
        uint32_t ticket = mu_event_count_prepare(&queue.progress);
        if (queue.written >= wanted)
            return;
        if (mu_now() >= deadline)
            break;
        mu_event_count_wait(&queue.progress, ticket, deadline);
    }
    queue.stalled_at = queue.written + 1;
}
