/* Passes the ranks' output on in whole, labelled lines. It has a thread of its own, so that a slow
 * reader holds up the ranks that write but never their supervision. */
#ifndef CLI_RUN_RELAY_H
#define CLI_RUN_RELAY_H

#include <pthread.h>
#include <stdbool.h>

typedef struct run_relay {
    pthread_t thread;
    int poller;
    int finish_event;
    bool is_started;
} run_relay;

bool run_relay_start(run_relay *relay);
/* Gives the end of a pipe whose lines go to `destination`, or -1 and errno. */
int run_relay_open(run_relay *relay, int rank, int destination);
/* Passes on what has been written so far, and stops. */
void run_relay_finish(run_relay *relay);

#endif
