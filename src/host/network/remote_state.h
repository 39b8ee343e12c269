/* What the files of the remote wire share. All of it is under the ledger's lock, bar the atomics.
 */
#ifndef MU_HOST_NETWORK_REMOTE_STATE_H
#define MU_HOST_NETWORK_REMOTE_STATE_H

#include "host/network/remote.h"
#include "host/queue_map.h"
#include "host/ucx/worker.h"

#define MU_CAUSE_CAPACITY 1024

enum {
    MU_FRAME_KNOCK = MU_FRAME_PRIVATE, /* the first over UCX, from the lower rank of a pair */
    MU_FRAME_FAREWELL /* the sender is closing, and stays until all that it sent has arrived */
};

typedef struct mu_remote_peer {
    uint32_t frames_sent;
    uint32_t frames_received;
    int moving;     /* large messages under way */
    char *address;  /* from when it arrives until it is used */
    char *obstacle; /* why UCX cannot reach the peer */
    bool wanted;    /* it is to be greeted once UCX has started, or failed to */
    bool greeted;   /* it has been sent our address, or why there is none */
    bool knocked;
    bool connected;
    bool leaving;    /* its farewell has come */
    bool owed_leave; /* and is yet to be answered */
    bool let_us_go;
} mu_remote_peer;

/* The thread that starts UCX, and attends to it while no caller does. */
typedef struct mu_watcher {
    mu_thread thread;
    int wake_fd;
    _Atomic unsigned polls; /* by anybody */
    _Atomic bool summoned;
    _Atomic bool watching; /* UCX's descriptor, or is about to */
} mu_watcher;

struct mu_remote {
    mu_wire wire;
    mu_ledger *ledger;
    mu_health *health;
    mu_match *match;
    mu_ucx *ucx;
    bool tried_ucx;
    bool closing;
    bool halted;
    mu_list inbox;      /* parcels whose turn has come */
    mu_queue_map early; /* those that came before it, by sender and number */
    mu_parcel_pool spare;
    mu_watcher watcher;
    char obstacle[MU_CAUSE_CAPACITY]; /* why UCX did not start */
    char fault[MU_CAUSE_CAPACITY];    /* fails the group at the next poll, where that is safe */
    char symptom[MU_CAUSE_CAPACITY];  /* for the watcher to report, which takes the lock */
    mu_remote_peer peers[];
};

/* remote.c */
void mu_remote_fault(mu_remote *remote, const char *format, ...) MU_PRINTF(2, 3);
/* Without the lock. Blocks. */
void mu_remote_start_ucx(mu_remote *remote);
/* Ends a handler's hold of the lock, once what it brought has been acted on. */
void mu_remote_settle_and_unlock(mu_remote *remote);

/* greeting.c: a pair's first words and its last, over the control links. */
mu_topic_handler mu_greeting_receive;
/* Sets about connecting to the peer. */
void mu_greeting_want(mu_remote *remote, int rank);
/* Answers the peer's farewell, if that is due. */
void mu_greeting_let_go(mu_remote *remote, int rank);

/* watcher.c */
void mu_watcher_start(mu_remote *remote);
/* Makes it look at once. */
void mu_watcher_summon(mu_watcher *watcher);
/* After each poll. */
void mu_watcher_note_poll(mu_remote *remote, bool moved);
/* After giving UCX work. */
void mu_watcher_note_work(mu_watcher *watcher);

#endif
