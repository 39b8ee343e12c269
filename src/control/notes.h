/* What travels between processes: notes, each a header and a body, in the machine's byte order. */
#ifndef MU_CONTROL_NOTES_H
#define MU_CONTROL_NOTES_H

#include "base/address.h"

#include <string.h>

#define MU_PROTOCOL_VERSION 3
#define MU_LONGEST_NOTE (64 * MU_MIB)
#define MU_SECRET_SIZE 16

/* How to reach one rank of one group. */
typedef struct mu_peer_info {
    mu_address address; /* where its process listens */
    int32_t pid;        /* 0: the rank is not known yet */
    uint64_t machine;   /* equal for ranks that can share memory */
    uint64_t process;   /* random, and the same in all groups of the process */
    uint64_t endpoint;  /* tells the rank from the others in its process */
    uint8_t secret[MU_SECRET_SIZE];
    char host[40];
} mu_peer_info;

typedef enum mu_note_type {
    /* Between processes. */
    MU_NOTE_HELLO,
    MU_NOTE_HEARTBEAT,
    /* Between the ranks of a group. */
    MU_NOTE_PING, /* asks for a heartbeat at once, and means nothing else */
    MU_NOTE_LINK,
    MU_NOTE_LINKED,
    MU_NOTE_GONE,
    MU_NOTE_VERDICT,
    MU_NOTE_SUSPECT,
    MU_NOTE_ALIVE,
    MU_NOTE_MAIL,
    MU_NOTE_TOPIC,
    MU_NOTE_QUESTION,
    MU_NOTE_ANSWER,
    MU_NOTE_JOIN,
    MU_NOTE_PROPOSE,
    MU_NOTE_ACCEPT,
    MU_NOTE_COMMIT,
    MU_NOTE_JOINERS,
    MU_NOTE_UNDECIDED,
    MU_NOTE_COMPLETED,
    MU_NOTE_INFORMED,
    MU_NOTE_TREE_ABORT,
    MU_NOTE_WAITING,
    MU_NOTE_SURVEY,
    MU_NOTE_SURVEY_ANSWER,
    MU_NOTE_SURVEY_RESULT,
    MU_NOTE_TYPE_COUNT
} mu_note_type;

typedef struct mu_route {
    uint64_t from_endpoint;
    uint64_t to_endpoint;
    int32_t from_rank;
    int32_t to_rank;
} mu_route;

typedef struct mu_note_header {
    uint32_t length; /* of the body */
    uint32_t type;
    uint64_t serial; /* rises with each note; in a heartbeat, that of the last one received */
    mu_route route;
} mu_note_header;

typedef enum mu_hello_kind {
    MU_HELLO_FIRST,
    MU_HELLO_AGAIN, /* an earlier connection has ended or stalled */
    MU_HELLO_PROBE  /* asks only whether the route's endpoint is open; if so, gets the pid */
} mu_hello_kind;

/* The first note from the end that dialled. */
typedef struct mu_hello {
    uint8_t secret[MU_SECRET_SIZE]; /* of the process that was dialled */
    uint32_t version;
    uint32_t kind;
    uint64_t process;
} mu_hello;

/* A body is a fixed head and then any bytes. One that was received is all in `rest`, unaligned. */
typedef struct mu_note {
    mu_note_type type;
    const void *head;
    size_t head_length;
    const void *rest;
    size_t rest_length;
} mu_note;

#define MU_NOTE_WITH(type, head, rest, rest_length) \
    (&(mu_note){(type), (head), sizeof *(head), (rest), (rest_length)})
#define MU_NOTE(type, head) MU_NOTE_WITH(type, head, NULL, 0)

/* Moves the first bytes of a received note to `head`; false if it is too short. */
static inline bool mu_note_take(mu_note *note, void *head, size_t length) {
    if (note->rest_length < length)
        return false;
    memcpy(head, note->rest, length);
    note->rest = (const char *)note->rest + length;
    note->rest_length -= length;
    return true;
}

#endif
