/* Notes in a buffer, one after the other, as on the wire. */
#ifndef MU_CONTROL_NOTE_QUEUE_H
#define MU_CONTROL_NOTE_QUEUE_H

#include "base/buffer.h"
#include "control/notes.h"

/* Fills in the header's type and length. When out of memory, leaves the queue as it was. */
static inline bool mu_queue_note(mu_buffer *queue, mu_note_header header, const mu_note *note) {
    header.type = note->type;
    header.length = (uint32_t)(note->head_length + note->rest_length);
    if (!mu_buffer_reserve(queue, sizeof header + header.length)) {
        queue->failed = false;
        return false;
    }
    mu_buffer_append(queue, &header, sizeof header);
    mu_buffer_append(queue, note->head, note->head_length);
    mu_buffer_append(queue, note->rest, note->rest_length);
    return true;
}

/* Reads the note at `*at` and moves past it. False if no whole note is there. */
static inline bool mu_next_note(const mu_buffer *queue, size_t *at, mu_note_header *header,
                                mu_note *note) {
    if (queue->length - *at < sizeof *header)
        return false;
    memcpy(header, queue->data + *at, sizeof *header);
    if (queue->length - *at - sizeof *header < header->length)
        return false;
    *note = (mu_note){.type = header->type,
                      .rest = queue->data + *at + sizeof *header,
                      .rest_length = header->length};
    *at += sizeof *header + header->length;
    return true;
}

#endif
