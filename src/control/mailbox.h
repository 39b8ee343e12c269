/* Messages between ranks for the layers above: small collectives over the links, and topics. */
#ifndef MU_CONTROL_MAILBOX_H
#define MU_CONTROL_MAILBOX_H

#include "control/node.h"

typedef enum mu_topic { MU_TOPIC_HOST, MU_TOPIC_UCX, MU_TOPIC_GPU, MU_TOPIC_COUNT } mu_topic;

/* Names for collectives. Those of one name pair up in order. */
enum {
    MU_KEY_PEERS = 1,
    MU_KEY_SEGMENT,
    MU_KEY_HOST,
    MU_KEY_GPU,
    MU_KEY_FORMED,
    MU_KEY_SPLIT,
    MU_KEY_PREPARED,
    MU_KEY_DEVICES,
    MU_KEY_FIRST_FREE
};
#define MU_KEY_SUBGROUPS (UINT64_C(1) << 63) /* with a hash of the members */

typedef struct mu_letter {
    mu_list in_mailbox;
    int sender;
    uint64_t key; /* or topic */
    size_t length;
    _Alignas(max_align_t) char data[];
} mu_letter;

typedef enum mu_collective_state {
    MU_COLLECTIVE_RUNNING,
    MU_COLLECTIVE_DONE,
    MU_COLLECTIVE_FAILED, /* since the group has */
    MU_COLLECTIVE_TIMED_OUT
} mu_collective_state;

/* The caller's memory, which the mailbox uses until the state is no longer RUNNING. */
typedef struct mu_collective {
    bool is_broadcast;  /* from the first member; else an all-gather */
    const int *members; /* NULL: the first `count` ranks */
    int count;
    uint64_t key;
    const void *item; /* this rank's part of an all-gather */
    size_t item_size;
    void *items; /* the result; a broadcast's one item */
    int64_t deadline;

    mu_collective_state state;
    int awaited; /* the rank whose mail it needs next */
    mu_list in_mailbox;
    int index;
    int64_t distance; /* doubles with each round */
    bool has_sent;
    char *known;
} mu_collective;

typedef struct mu_mailbox {
    mu_list mail;
    mu_list topics[MU_TOPIC_COUNT];
    mu_list running;
} mu_mailbox;

void mu_mailbox_init(mu_mailbox *mailbox);
void mu_mailbox_free(mu_mailbox *mailbox);
/* The fields up to the deadline are filled in, and the rest is zero. */
void mu_mailbox_start(mu_control *control, mu_collective *collective);
/* Ends it as failed, if it still runs. */
void mu_mailbox_cancel(mu_collective *collective);
/* A rank that a running collective waits for, among those that `chosen` (NULL: all) picks; else -1.
 */
int mu_mailbox_awaited(const mu_control *control, bool (*chosen)(const mu_control *, int rank));

void mu_mailbox_send(mu_control *control, int rank, mu_topic topic, const void *data,
                     size_t length);
/* The oldest on that topic, which the caller frees; or NULL. */
mu_letter *mu_mailbox_take(mu_mailbox *mailbox, mu_topic topic);

bool mu_mailbox_receive(mu_control *control, int sender, mu_note *note);
int64_t mu_mailbox_step(mu_control *control);

#endif
