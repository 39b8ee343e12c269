/* What travels on a control link: notes, each a header and a body, in the machine's byte order. */
#ifndef MU_HEALTH_NOTES_H
#define MU_HEALTH_NOTES_H

#include "health/card.h"

#include <string.h>

#define MU_LINK_VERSION 1
#define MU_LONGEST_NOTE (64 * MU_MIB)

typedef enum mu_note_type {
    MU_NOTE_HELLO,
    MU_NOTE_HEARTBEAT,
    MU_NOTE_GONE,
    MU_NOTE_VERDICT,
    MU_NOTE_MAIL,
    MU_NOTE_TOPIC,
    MU_NOTE_QUESTION,
    MU_NOTE_ANSWER,
    MU_NOTE_JOIN,
    MU_NOTE_PROPOSE,
    MU_NOTE_ACCEPT,
    MU_NOTE_COMMIT,
    MU_NOTE_INFORMED,
    MU_NOTE_TYPE_COUNT
} mu_note_type;

typedef struct mu_note_header {
    uint32_t length; /* of the body */
    uint32_t type;
} mu_note_header;

/* As a hello's rank: the caller asks only whether the group is open, and gets the pid. */
#define MU_PROBE (-1)

/* The first note from the end that dialled. */
typedef struct mu_hello {
    uint8_t secret[MU_SECRET_SIZE]; /* from the card of the rank that was dialled */
    uint32_t version;
    int32_t rank;
    mu_card card;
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
