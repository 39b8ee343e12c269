/* What the files of the remote wire share. All of it is under the ledger's lock. */
#ifndef MU_HOST_NETWORK_REMOTE_STATE_H
#define MU_HOST_NETWORK_REMOTE_STATE_H

#include "base/buffer.h"
#include "host/network/remote.h"
#include "host/network/watcher.h"
#include "host/queue_map.h"
#include "host/ucx/worker.h"

#define MU_CAUSE_CAPACITY 1024

enum {
    MU_FRAME_HELLO = MU_FRAME_PRIVATE, /* the first over UCX, from the lower rank of a pair */
    MU_FRAME_CLOSE, /* the sender is closing, and stays until all that it sent has arrived */
    /* These two take the control links alone, and so need no number. */
    MU_FRAME_CHUNK,    /* the next part of a large message */
    MU_FRAME_CHUNK_ACK /* `size` bytes of chunks have been taken */
};

typedef struct mu_link_flows mu_link_flows;

typedef struct mu_remote_peer {
    uint32_t frames_sent;
    uint32_t frames_received;
    int moving;                /* large messages under way */
    char *address;             /* from when it arrives until it is used */
    char *connect_error;       /* why UCX cannot reach the peer */
    mu_link_flows *link_flows; /* once a large message has taken the control link */
    bool sends_data_by_link;   /* each end chooses for its own data, before the first of it */
    bool wanted;               /* it gets our address once UCX has started */
    bool address_sent;         /* or else why there is none */
    bool said_hello;
    bool connected;
    bool closing;        /* its MU_FRAME_CLOSE has come */
    bool owed_close_ack; /* and is yet to be answered */
    bool needs_no_more;  /* it has answered ours, or is closing itself */
} mu_remote_peer;

struct mu_remote {
    mu_wire wire;
    mu_ledger *ledger;
    mu_health *health;
    mu_match *match;
    mu_ucx *ucx;
    mu_ucx *stopped_ucx; /* nobody polls it any more, and the job is destroying it */
    enum { MU_UCX_UNUSED, MU_UCX_WANTED, MU_UCX_TRIED } ucx_state;
    mu_ucx_events events;
    int connecting; /* peers that have our address, and are not connected yet */
    bool closing;
    bool halted;
    mu_list inbox;      /* packets that are next in their sender's order */
    mu_queue_map early; /* those that overtook another, by sender and number */
    mu_packet_pool spare;
    mu_buffer link_note; /* where a frame is joined to its payload */
    mu_job job;
    mu_watch watch;
    char start_error[MU_CAUSE_CAPACITY]; /* why UCX did not start */
    char fault[MU_CAUSE_CAPACITY];       /* fails the group at the next poll, where that is safe */
    char symptom[MU_CAUSE_CAPACITY];     /* for the job to report; fixed once set */
    mu_remote_peer peers[];
};

/* remote.c */
void mu_remote_fault(mu_remote *remote, const char *format, ...) MU_PRINTF(2, 3);
/* For a large message that has been pushed or pulled in full. */
void mu_remote_finish(mu_remote *remote, mu_message *message);
/* Ends a handler's hold of the lock, once what it brought has been acted on. */
void mu_remote_poll_and_unlock(mu_remote *remote);

/* handshake.c: how a pair connects and parts, over the control links. */
mu_topic_handler mu_handshake_receive;
/* Sets about connecting to the peer. */
void mu_handshake_start(mu_remote *remote, int rank);
/* Answers the peer's MU_FRAME_CLOSE, if that is due. */
void mu_handshake_ack_close(mu_remote *remote, int rank);
/* Has the user told, once, that data to the peer goes without UCX. */
void mu_handshake_report_slow_path(mu_remote *remote, int rank);

/* link_data.c */
void mu_link_send(mu_remote *remote, int rank, const mu_envelope *envelope, const void *payload,
                  size_t bytes);
void mu_link_push(mu_remote *remote, mu_message *message);
void mu_link_pull(mu_remote *remote, mu_message *message);
/* For chunks and their acknowledgements. False if none such is due. */
bool mu_link_receive(mu_remote *remote, int rank, const mu_frame *frame, const void *payload,
                     size_t bytes);

/* ucx_job.c */
muster_status mu_ucx_job_init(mu_remote *remote);
/* Has UCX started in the background, unless that has been asked for already. */
void mu_ucx_job_start(mu_remote *remote);
/* Hands the worker to the watcher. False if it has something to do, and must be polled first. */
bool mu_remote_arm(mu_remote *remote);

#endif
