#include "run/relay.h"

#include "run/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct pipe_end {
    int fd;
    run_stream stream;
} pipe_end;

/* If the lines cannot be written, closing the pipe tells the rank, as it would without a relay. */
static void pump(run_relay *relay, pipe_end *from) {
    run_stream *stream = &from->stream;
    ssize_t got = read(from->fd, stream->text + stream->length, RUN_LONGEST_LINE - stream->length);
    stream->length += got > 0 ? (size_t)got : 0;
    int error = run_stream_pass_on(stream, got <= 0);
    if (error != 0 && relay->write_error == 0)
        relay->write_error = error;
    if (error == 0 && got > 0)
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

static bool are_one_file(int a, int b) {
    struct stat first;
    struct stat second;
    return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

bool run_relay_start(run_relay *relay) {
    struct epoll_event finish = {.events = EPOLLIN | EPOLLONESHOT};
    relay->has_one_output = are_one_file(STDOUT_FILENO, STDERR_FILENO);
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
    pipe_end *from = malloc(sizeof *from);
    if (!from || pipe2(ends, O_CLOEXEC)) {
        free(from);
        return -1;
    }
    from->fd = ends[0];
    bool is_apart = destination == STDERR_FILENO && !relay->has_one_output;
    run_stream_init(&from->stream, rank, destination, &relay->outputs[is_apart]);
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
