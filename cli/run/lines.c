#include "run/lines.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Collects lines, so that many go out in one write. */
typedef struct batch {
    int fd;
    int error;
    size_t length;
    char text[2 * RUN_LONGEST_LINE];
} batch;

static void flush(batch *lines) {
    for (size_t done = 0; done < lines->length && lines->error == 0;) {
        ssize_t written = write(lines->fd, lines->text + done, lines->length - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = lines->fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            lines->error = errno;
    }
    lines->length = 0;
}

static void append(batch *lines, const char *text, size_t length) {
    memcpy(lines->text + lines->length, text, length);
    lines->length += length;
}

/* Makes the output end in the label and `text`, part of which may be there already. */
static void show(batch *lines, run_stream *stream, const char *text, size_t length) {
    const run_stream *writer = stream->output->writer;
    size_t shown = writer == stream ? stream->shown : 0;
    if (lines->length + length + sizeof stream->label + strlen("\n\r\n") > sizeof lines->text)
        flush(lines);
    if (writer && writer != stream)
        append(lines, "\n", 1);
    if (shown == 0)
        append(lines, stream->label, strlen(stream->label));
    append(lines, text + shown, length - shown);
    stream->output->writer = stream;
    stream->shown = length;
    stream->is_drawn = true;
}

/* `ending` is a newline or a carriage return. */
static void end_piece(batch *lines, run_stream *stream, const char *text, size_t length,
                      char ending) {
    bool is_empty_line = ending == '\n' && !stream->is_drawn;
    if (length > stream->shown || is_empty_line)
        show(lines, stream, text, length);
    if (stream->output->writer == stream) {
        if (lines->length == sizeof lines->text)
            flush(lines);
        append(lines, &ending, 1);
    }
    stream->shown = 0;
    stream->is_bar = ending == '\r';
    if (stream->is_bar)
        return;
    stream->is_drawn = false;
    if (stream->output->writer == stream)
        stream->output->writer = NULL;
}

/* A carriage return right before a newline is part of an ordinary line. */
static const char *find_ending(const char *at, const char *end) {
    for (; at < end; at++) {
        if (*at == '\n' || (*at == '\r' && (at + 1 == end || at[1] != '\n')))
            return at;
    }
    return NULL;
}

void run_stream_init(run_stream *stream, int rank, int destination, run_output *output) {
    memset(stream, 0, offsetof(run_stream, text));
    stream->destination = destination;
    stream->output = output;
    snprintf(stream->label, sizeof stream->label, "[rank %d] ", rank);
}

int run_stream_pass_on(run_stream *stream, bool has_ended) {
    batch lines;
    lines.fd = stream->destination;
    lines.error = 0;
    lines.length = 0;
    const char *at = stream->text;
    const char *end = at + stream->length;
    for (const char *ending; (ending = find_ending(at, end)); at = ending + 1)
        end_piece(&lines, stream, at, (size_t)(ending - at), *ending);
    size_t left = (size_t)(end - at);
    if (left == RUN_LONGEST_LINE || (has_ended && (left > 0 || stream->is_drawn))) {
        end_piece(&lines, stream, at, left, '\n');
        left = 0;
    } else if (stream->is_bar && left > stream->shown) {
        show(&lines, stream, at, left);
    }
    memmove(stream->text, at, left);
    stream->length = left;
    flush(&lines);
    if (lines.error != 0 && stream->output->writer == stream)
        stream->output->writer = NULL;
    return lines.error;
}
