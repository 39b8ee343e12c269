/* Host data over the control links, for pairs that UCX cannot connect.
 *
 * A large message goes in chunks, which the receiver acknowledges once they are in its buffer. The
 * sender keeps within a window, so the links' queues stay short: memory is bounded, and a heartbeat
 * or a verdict never waits behind much. */
#include "host/network/remote_state.h"

#include <stdlib.h>

#define CHUNK_BYTES MU_LARGEST_PAYLOAD
/* What may be unacknowledged for all peers together, and the bounds for one. */
#define WINDOW_FOR_ALL (8 * MU_MIB)
#define LEAST_WINDOW (2 * CHUNK_BYTES)
#define MOST_WINDOW MU_MIB

/* Large messages in one direction, in order. */
typedef struct flow {
    mu_list messages;
    size_t done;           /* bytes of the first */
    size_t unacknowledged; /* bytes of them all */
} flow;

struct mu_link_flows {
    flow out;
    flow in;
};

static size_t window_of(const mu_remote *remote) {
    return MU_MIN(MU_MAX(WINDOW_FOR_ALL / remote->ledger->size, LEAST_WINDOW), MOST_WINDOW);
}

void mu_link_send(mu_remote *remote, int rank, const mu_envelope *envelope, const void *payload,
                  size_t bytes) {
    if (bytes == 0) {
        mu_health_send(remote->health, rank, MU_TOPIC_HOST, envelope, sizeof *envelope);
        return;
    }
    mu_buffer *note = &remote->link_note;
    note->length = 0;
    mu_buffer_append(note, envelope, sizeof *envelope);
    mu_buffer_append(note, payload, bytes);
    if (note->failed)
        mu_remote_fault(remote, "out of memory");
    else
        mu_health_send(remote->health, rank, MU_TOPIC_HOST, note->data, note->length);
}

static mu_link_flows *flows_with(mu_remote *remote, int rank) {
    mu_link_flows **flows = &remote->peers[rank].link_flows;
    if (*flows)
        return *flows;
    *flows = calloc(1, sizeof **flows);
    if (!*flows) {
        mu_remote_fault(remote, "out of memory");
        return NULL;
    }
    mu_list_init(&(*flows)->out.messages);
    mu_list_init(&(*flows)->in.messages);
    return *flows;
}

static mu_message *first_of(const flow *direction) {
    return MU_CONTAINER(direction->messages.next, mu_message, link);
}

static size_t next_chunk_bytes(const flow *direction) {
    return MU_MIN(first_of(direction)->bytes - direction->done, CHUNK_BYTES);
}

static void advance(mu_remote *remote, flow *direction, size_t bytes) {
    mu_message *message = first_of(direction);
    direction->unacknowledged += bytes;
    direction->done += bytes;
    if (direction->done < message->bytes)
        return;
    direction->done = 0;
    mu_list_remove(&message->link);
    mu_remote_finish(remote, message);
}

static void fill_window(mu_remote *remote, int rank, flow *out) {
    while (!remote->halted && !mu_list_empty(&out->messages) &&
           out->unacknowledged < window_of(remote)) {
        size_t bytes = next_chunk_bytes(out);
        mu_envelope envelope = {.frame = {.size = bytes, .type = MU_FRAME_CHUNK}};
        mu_link_send(remote, rank, &envelope, first_of(out)->data + out->done, bytes);
        if (remote->fault[0])
            return;
        advance(remote, out, bytes);
    }
}

void mu_link_push(mu_remote *remote, mu_message *message) {
    mu_link_flows *flows = flows_with(remote, message->peer);
    if (!flows)
        return;
    mu_list_append(&flows->out.messages, &message->link);
    fill_window(remote, message->peer, &flows->out);
}

void mu_link_pull(mu_remote *remote, mu_message *message) {
    mu_link_flows *flows = flows_with(remote, message->peer);
    if (flows)
        mu_list_append(&flows->in.messages, &message->link);
}

static bool take_chunk(mu_remote *remote, int rank, flow *in, const void *payload, size_t bytes) {
    if (mu_list_empty(&in->messages) || bytes != next_chunk_bytes(in))
        return false;
    memcpy(first_of(in)->data + in->done, payload, bytes);
    advance(remote, in, bytes);
    if (in->unacknowledged >= window_of(remote) / 4) {
        mu_envelope envelope = {.frame = {.size = in->unacknowledged, .type = MU_FRAME_CHUNK_ACK}};
        mu_link_send(remote, rank, &envelope, NULL, 0);
        in->unacknowledged = 0;
    }
    return true;
}

bool mu_link_receive(mu_remote *remote, int rank, const mu_frame *frame, const void *payload,
                     size_t bytes) {
    mu_link_flows *flows = remote->peers[rank].link_flows;
    if (!flows)
        return false;
    if (frame->type == MU_FRAME_CHUNK)
        return take_chunk(remote, rank, &flows->in, payload, bytes);
    if (bytes > 0 || frame->size > flows->out.unacknowledged)
        return false;
    flows->out.unacknowledged -= frame->size;
    fill_window(remote, rank, &flows->out);
    return true;
}
