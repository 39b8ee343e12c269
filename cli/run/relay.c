#include "run/relay.h"

#include "run/system.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A longer line is broken. */
enum { LONGEST_LINE = 65536, LABEL_CAPACITY = 24 };

typedef struct stream {
    int fd;
    int destination;
    size_t length;
    char label[LABEL_CAPACITY];
    char text[LONGEST_LINE];
} stream;

typedef struct batch {
    size_t length;
    char text[LABEL_CAPACITY + LONGEST_LINE + 1];
} batch;

static bool flush(batch *lines, int fd) {
    for (size_t done = 0; done < lines->length;) {
        ssize_t written = write(fd, lines->text + done, lines->length - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            return false;
    }
    lines->length = 0;
    return true;
}

static bool add_line(batch *lines, const stream *from, const char *line, size_t length) {
    if (lines->length + LABEL_CAPACITY + length + 1 > sizeof lines->text &&
        !flush(lines, from->destination))
        return false;
    char *end = mempcpy(stpcpy(lines->text + lines->length, from->label), line, length);
    *end++ = '\n';
    lines->length = (size_t)(end - lines->text);
    return true;
}

static bool pass_lines(stream *from, bool is_over) {
    batch lines;
    const char *at = from->text;
    size_t left = from->length;
    lines.length = 0;
    while (left > 0) {
        const char *newline = memchr(at, '\n', left);
        if (!newline && !is_over && left < LONGEST_LINE)
            break;
        size_t length = newline ? (size_t)(newline - at) : left;
        if (!add_line(&lines, from, at, length))
            return false;
        at += length + (newline != NULL);
        left -= length + (newline != NULL);
    }
    memmove(from->text, at, left);
    from->length = left;
    return flush(&lines, from->destination);
}

/* If the lines cannot be written, closing the pipe tells the rank, as it would without a relay. */
static void pump(run_relay *relay, stream *from) {
    ssize_t got = read(from->fd, from->text + from->length, LONGEST_LINE - from->length);
    from->length += got > 0 ? (size_t)got : 0;
    bool is_written = pass_lines(from, got <= 0);
    if (!is_written && errno != EPIPE)
        run_say("cannot write the ranks' output: %m");
    if (is_written && got > 0)
        return;
    epoll_ctl(relay->poller, EPOLL_CTL_DEL, from->fd, NULL);
    close(from->fd);
    free(from);
}

static void *run(void *arg) {
    run_relay *relay = arg;
    for (int timeout = -1;;) {
        struct epoll_event event;
        int count = epoll_wait(relay->poller, &event, 1, timeout);
        if (count == 0)
            return NULL;
        if (count > 0 && event.data.ptr)
            pump(relay, event.data.ptr);
        else if (count > 0)
            timeout = 0;
    }
}

bool run_relay_start(run_relay *relay) {
    struct epoll_event finish = {.events = EPOLLIN | EPOLLONESHOT};
    relay->poller = epoll_create1(EPOLL_CLOEXEC);
    relay->finish_event = eventfd(0, EFD_CLOEXEC);
    if (relay->poller >= 0 && relay->finish_event >= 0 &&
        epoll_ctl(relay->poller, EPOLL_CTL_ADD, relay->finish_event, &finish) == 0) {
        errno = pthread_create(&relay->thread, NULL, run, relay);
        relay->is_started = errno == 0;
    }
    return relay->is_started || run_say("cannot label the output: %m");
}

int run_relay_open(run_relay *relay, int rank, int destination) {
    int ends[2];
    stream *from = malloc(sizeof *from);
    if (!from || pipe2(ends, O_CLOEXEC)) {
        free(from);
        return -1;
    }
    from->fd = ends[0];
    from->destination = destination;
    from->length = 0;
    snprintf(from->label, sizeof from->label, "[rank %d] ", rank);
    struct epoll_event readable = {.events = EPOLLIN, .data.ptr = from};
    if (epoll_ctl(relay->poller, EPOLL_CTL_ADD, ends[0], &readable) == 0)
        return ends[1];
    free(from);
    close(ends[0]);
    close(ends[1]);
    return -1;
}

void run_relay_finish(run_relay *relay) {
    if (!relay->is_started)
        return;
    eventfd_write(relay->finish_event, 1);
    pthread_join(relay->thread, NULL);
    close(relay->finish_event);
    close(relay->poller);
    relay->is_started = false;
}
