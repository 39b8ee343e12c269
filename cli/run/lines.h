/* Turns what a rank writes into labelled lines.
 *
 * A line is held back until its newline, so that it stays whole. A carriage return shows that it is
 * a progress bar, which may never get one: from then on the line is passed on as it comes, and each
 * redrawing is labelled. If another stream writes meanwhile, the bar goes on in a new line. */
#ifndef CLI_RUN_LINES_H
#define CLI_RUN_LINES_H

#include <stdbool.h>
#include <stddef.h>

enum { RUN_LONGEST_LINE = 65536 }; /* a longer one is broken */

/* A file that several streams go to. */
typedef struct run_output {
    const struct run_stream *writer; /* whose line it ends in; NULL after a newline */
} run_output;

/* The stdout or stderr of one rank. */
typedef struct run_stream {
    int destination;
    run_output *output;
    char label[24];
    bool is_bar;   /* the line has had a carriage return */
    bool is_drawn; /* some of the line has been passed on */
    size_t shown;  /* how much of `text` has */
    size_t length;
    char text[RUN_LONGEST_LINE]; /* since the last newline or carriage return */
} run_stream;

void run_stream_init(run_stream *stream, int rank, int destination, run_output *output);
/* After text was appended, writes what is ready and leaves room for more. Gives 0, or the errno of
 * a write that failed. */
int run_stream_pass_on(run_stream *stream, bool has_ended);

#endif
