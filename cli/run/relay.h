/* Passes the ranks' output on in whole, labelled lines. It has a thread of its own, so that a slow
 * reader holds up the ranks that write but never their supervision. */
#ifndef CLI_RUN_RELAY_H
#define CLI_RUN_RELAY_H

#include "run/lines.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct run_relay {
    pthread_t thread;
    int poller;
    int finish_event;
    bool is_started;
    bool has_one_output; /* stdout and stderr are the same file */
    run_output outputs[2];
    atomic_int write_error; /* the errno with which output was first lost, or 0 */
} run_relay;

bool run_relay_start(run_relay *relay);
/* Gives the end of a pipe whose lines go to `destination`, or -1 and errno. */
int run_relay_open(run_relay *relay, int rank, int destination);
/* Passes on what has been written so far, and stops. */
void run_relay_finish(run_relay *relay);

#endif
