#include "host/shm/channels.h"

#include "host/shm/copy.h"

#include <stdlib.h>

#define EAGER_LIMIT (8 * MU_KIB)
#define SMALLEST_CHUNK (8 * MU_KIB)
#define LARGEST_CHUNK (64 * MU_KIB)
#define BORROWED_PER_POLL MU_MIB
enum { FRAME_CHUNK = MU_FRAME_PRIVATE, FRAMES_PER_POLL = 8, CHUNKS_PER_MESSAGE = 8 };

/* A shuttle is a buffer that the two ranks of a pair pass back and forth: whoever has read one owns
 * it, and writes its next payload there. The lines are then in its own cache, where those of the
 * ring would first have to be fetched back from the reader. That halves the time of an exchange. A
 * rank that only sends soon has none, and uses the ring. */
#define SHUTTLE_BYTES (16 * MU_KIB)
enum { MOST_SHUTTLES = 32, IN_RING = -1 };

/* One end of a channel. Counts never wrap; positions in the rings are taken from them. */
typedef struct end {
    mu_channel *channel;
    mu_channel_cell *cell; /* the next one */
    uint64_t cells;
    uint64_t bytes;
    mu_list streams; /* large messages, in the order of their chunks */
} end;

typedef struct pair {
    end in;
    end out;
    /* The reader's counts as last seen. Looking costs a cache miss, so it waits until needed. */
    uint64_t cells_read;
    uint64_t bytes_read;
    int shuttle_count; /* that this rank owns; the last is the one it read last */
    int8_t shuttles[MOST_SHUTTLES];
    char *shuttle_bases[2]; /* of the even ones and the odd ones */
    mu_handover handover;
    mu_event_count *wakeups;
    int rank;
} pair;

typedef struct channels {
    mu_wire wire;
    const mu_segment *segment;
    mu_views *views;
    mu_match *match;
    mu_list borrowed; /* messages that are being read in their senders' heaps */
    size_t ring_bytes;
    pair pairs[];
} channels;

static channels *channels_of(mu_wire *wire) {
    return MU_CONTAINER(wire, channels, wire);
}

static pair *pair_with(channels *self, int rank) {
    if (rank < self->segment->count && self->pairs[rank].rank == rank)
        return &self->pairs[rank];
    return &self->pairs[mu_segment_index_of(self->segment, rank)];
}

static size_t payload_bytes(const mu_frame *frame) {
    return frame->type == FRAME_CHUNK ? frame->size : mu_frame_payload_bytes(frame);
}

/* The byte count after a payload. One that would straddle the ring's end starts over instead. */
static uint64_t bytes_after(const channels *self, const end *side, size_t bytes) {
    if (bytes <= MU_CHANNEL_INLINE)
        return side->bytes;
    size_t span = mu_round_up(bytes, MU_CACHE_LINE);
    size_t left = self->ring_bytes - (side->bytes & (self->ring_bytes - 1));
    return side->bytes + (span > left ? left : 0) + span;
}

static char *payload_of(const channels *self, const end *side, size_t bytes, uint64_t after) {
    if (bytes <= MU_CHANNEL_INLINE)
        return side->cell->payload;
    uint64_t start = after - mu_round_up(bytes, MU_CACHE_LINE);
    return (char *)(side->channel + 1) + (start & (self->ring_bytes - 1));
}

static void advance(end *side, uint64_t after) {
    side->cells++;
    side->bytes = after;
    if (++side->cell == side->channel->cells + MU_CHANNEL_CELLS)
        side->cell = side->channel->cells;
}

static bool fits(const channels *self, const pair *peer, uint64_t after) {
    return peer->out.cells - peer->cells_read < MU_CHANNEL_CELLS &&
           after - peer->bytes_read <= self->ring_bytes;
}

static bool has_room(const channels *self, pair *peer, uint64_t after) {
    if (MU_LIKELY(fits(self, peer, after)))
        return true;
    peer->cells_read = atomic_load_explicit(&peer->out.channel->cells_read, memory_order_acquire);
    peer->bytes_read = atomic_load_explicit(&peer->out.channel->bytes_read, memory_order_acquire);
    return fits(self, peer, after);
}

static char *shuttle_at(const pair *peer, int shuttle) {
    return peer->shuttle_bases[shuttle % 2] + (size_t)shuttle / 2 * SHUTTLE_BYTES;
}

/* A payload that is not in its cell leaves room there to say where it is. */
static bool write_frame(channels *self, pair *peer, const mu_frame *frame, const void *payload) {
    end *out = &peer->out;
    size_t bytes = payload_bytes(frame);
    bool shuttles = bytes > MU_CHANNEL_INLINE && bytes <= SHUTTLE_BYTES && peer->shuttle_count > 0;
    uint64_t after = shuttles ? out->bytes : bytes_after(self, out, bytes);
    if (!has_room(self, peer, after))
        return false;
    int8_t place = IN_RING;
    if (shuttles) {
        place = peer->shuttles[--peer->shuttle_count];
        memcpy(shuttle_at(peer, place), payload, bytes);
    } else {
        mu_copy_in(&peer->handover, payload_of(self, out, bytes, after), payload, bytes);
    }
    if (bytes > MU_CHANNEL_INLINE)
        out->cell->place = place;
    out->cell->frame = *frame;
    atomic_store_explicit(&out->cell->number, out->cells + 1, memory_order_release);
    advance(out, after);
    return true;
}

static bool write_offer(channels *self, pair *peer, mu_frame offer, const void *data) {
    uint64_t offset = mu_views_offer(self->views, data, offer.size);
    offer.type = offset == MU_NOT_IN_HEAP ? MU_FRAME_OFFER : MU_FRAME_LOAN;
    return write_frame(self, peer, &offer, &offset);
}

static bool put(mu_wire *wire, int rank, const mu_frame *frame, const void *payload) {
    channels *self = channels_of(wire);
    pair *peer = pair_with(self, rank);
    if (!(frame->type == MU_FRAME_OFFER ? write_offer(self, peer, *frame, payload)
                                        : write_frame(self, peer, frame, payload)))
        return false;
    mu_event_count_notify(peer->wakeups);
    return true;
}

static void push(mu_wire *wire, mu_message *message) {
    mu_list_append(&pair_with(channels_of(wire), message->peer)->out.streams, &message->link);
}

static void pull(mu_wire *wire, mu_message *message) {
    mu_list_append(&pair_with(channels_of(wire), message->peer)->in.streams, &message->link);
}

static bool borrow(mu_wire *wire, mu_message *message, const void *payload) {
    channels *self = channels_of(wire);
    uint64_t offset = 0;
    memcpy(&offset, payload, sizeof offset);
    mu_views_look(self->views);
    message->lent = mu_views_find(self->views, (int)(pair_with(self, message->peer) - self->pairs),
                                  offset, message->bytes);
    if (!message->lent)
        return false;
    mu_list_append(&self->borrowed, &message->link);
    self->views->reads++;
    return true;
}

static void take_bytes(const mu_message *message, const void *from, size_t bytes) {
    mu_copy_out(message->data + message->moved, from, bytes, message->bytes >= MU_STREAMING_BYTES);
}

/* A message that may be spoilt stays pending, as the group is about to fail. */
static MU_NEVER_INLINE bool read_borrowed(channels *self) {
    mu_message *message = MU_CONTAINER(self->borrowed.next, mu_message, link);
    size_t bytes = MU_MIN(message->bytes - message->moved, BORROWED_PER_POLL);
    take_bytes(message, message->lent + message->moved, bytes);
    message->moved += bytes;
    if (message->moved < message->bytes)
        return true;
    mu_list_remove(&message->link);
    if (mu_views_read_is_good(self->views))
        mu_match_return(self->match, message);
    return true;
}

static mu_message *first_stream(const end *side) {
    return MU_CONTAINER(side->streams.next, mu_message, link);
}

/* Returns whether the message goes on. */
static bool count_moved(mu_message *message, size_t bytes) {
    message->moved += bytes;
    if (message->moved < message->bytes)
        return true;
    mu_list_remove(&message->link);
    mu_match_finish(message);
    return false;
}

static size_t next_chunk(const channels *self, const pair *peer, const mu_message *message) {
    size_t chunk = mu_round_up(message->bytes / CHUNKS_PER_MESSAGE, MU_SEGMENT_PAGE);
    chunk = MU_MIN(MU_MAX(chunk, SMALLEST_CHUNK), MU_MIN(LARGEST_CHUNK, self->ring_bytes / 4));
    chunk = peer->shuttle_count > 0 ? MU_MIN(chunk, SHUTTLE_BYTES) : chunk;
    return MU_MIN(chunk, message->bytes - message->moved);
}

static bool write_chunks(channels *self, pair *peer) {
    int written = 0;
    while (written < FRAMES_PER_POLL && !mu_list_empty(&peer->out.streams)) {
        mu_message *message = first_stream(&peer->out);
        mu_frame frame = {.size = next_chunk(self, peer, message), .type = FRAME_CHUNK};
        if (!write_frame(self, peer, &frame, message->data + message->moved))
            break;
        /* A head start; the notification that counts comes after. */
        mu_event_count_notify_fenced(peer->wakeups);
        count_moved(message, frame.size);
        written++;
    }
    return written > 0;
}

static bool read_chunk(pair *peer, const void *payload, size_t bytes) {
    mu_message *message = first_stream(&peer->in);
    take_bytes(message, payload, bytes);
    return count_moved(message, bytes);
}

static bool has_frame(const end *in) {
    return atomic_load_explicit(&in->cell->number, memory_order_acquire) == in->cells + 1;
}

/* Returns false when polling should stop for now. */
static bool read_frames(channels *self, pair *peer) {
    end *in = &peer->in;
    for (int frames = 0; frames < FRAMES_PER_POLL && has_frame(in); frames++) {
        const mu_frame *frame = &in->cell->frame;
        size_t bytes = payload_bytes(frame);
        int8_t place = bytes > MU_CHANNEL_INLINE ? in->cell->place : (int8_t)IN_RING;
        uint64_t after = place == IN_RING ? bytes_after(self, in, bytes) : in->bytes;
        const char *payload =
            place == IN_RING ? payload_of(self, in, bytes, after) : shuttle_at(peer, place);
        bool more = frame->type == FRAME_CHUNK
                        ? read_chunk(peer, payload, bytes)
                        : mu_match_deliver(self->match, peer->rank, frame, payload);
        if (place != IN_RING)
            peer->shuttles[peer->shuttle_count++] = place;
        advance(in, after);
        atomic_store_explicit(&in->channel->bytes_read, in->bytes, memory_order_release);
        atomic_store_explicit(&in->channel->cells_read, in->cells, memory_order_release);
        if (!more)
            return false;
    }
    return true;
}

static bool poll_pairs(mu_wire *wire) {
    channels *self = channels_of(wire);
    bool moved = false;
    for (pair *peer = self->pairs; peer < self->pairs + self->segment->count; peer++) {
        if (MU_LIKELY(!has_frame(&peer->in) && mu_list_empty(&peer->out.streams)))
            continue;
        uint64_t cells_before = peer->in.cells;
        if (!read_frames(self, peer) && mu_match_has_failed(self->match))
            return true;
        if (write_chunks(self, peer) || peer->in.cells != cells_before) {
            mu_event_count_notify(peer->wakeups);
            moved = true;
        }
    }
    return (MU_UNLIKELY(!mu_list_empty(&self->borrowed)) && read_borrowed(self)) || moved;
}

static void open_end(end *side, mu_channel *channel) {
    side->channel = channel;
    side->cell = channel->cells;
    mu_list_init(&side->streams);
}

/* Each starts with those behind the ring that it writes: the lower rank with the even ones. */
static void deal_shuttles(const channels *self, pair *peer, bool is_higher) {
    peer->shuttle_bases[is_higher] = (char *)(peer->out.channel + 1) + self->ring_bytes;
    peer->shuttle_bases[!is_higher] = (char *)(peer->in.channel + 1) + self->ring_bytes;
    size_t count = MU_MIN(self->ring_bytes / 2 / SHUTTLE_BYTES, MOST_SHUTTLES / 2);
    while ((size_t)peer->shuttle_count < count) {
        peer->shuttles[peer->shuttle_count] = (int8_t)(2 * peer->shuttle_count + is_higher);
        peer->shuttle_count++;
    }
}

mu_wire *mu_channels_create(mu_views *views, mu_match *match) {
    const mu_segment *segment = views->segment;
    channels *self = calloc(1, sizeof *self + segment->count * sizeof(pair));
    if (!self)
        return NULL;
    self->wire = (mu_wire){.name = "shm",
                           .eager_limit = MU_MIN(EAGER_LIMIT, segment->ring_bytes / 4),
                           .put = put,
                           .push = push,
                           .pull = pull,
                           .borrow = borrow,
                           .poll = poll_pairs};
    self->segment = segment;
    self->views = views;
    self->match = match;
    mu_list_init(&self->borrowed);
    self->ring_bytes = segment->ring_bytes;
    for (int index = 0; index < segment->count; index++) {
        pair *peer = &self->pairs[index];
        open_end(&peer->in, mu_segment_channel(segment, index, segment->index));
        open_end(&peer->out, mu_segment_channel(segment, segment->index, index));
        deal_shuttles(self, peer, segment->index > index);
        peer->wakeups = &mu_segment_head(segment, index)->wakeups;
        peer->rank = segment->ranks[index];
    }
    return &self->wire;
}
