#include "base/clock.h"
#include "base/error.h"
#include "host/mismatch.h"
#include "host/network/remote_state.h"
#include "host/ucx/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* A peer's death or closing wakes nobody, so a closing rank looks this often. */
#define CHECK_PEERS_EVERY (5 * MU_MS)
/* The most that a GPU call's check has to say. */
#define LARGEST_CHECK sizeof(uint64_t)

static mu_remote *remote_of(mu_wire *wire) {
    return MU_CONTAINER(wire, mu_remote, wire);
}

void mu_remote_fault(mu_remote *remote, const char *format, ...) {
    if (remote->fault[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(remote->fault, sizeof remote->fault, format, arguments);
    va_end(arguments);
    mu_ledger_wake(remote->ledger);
}

/* ---- Sending ---- */

static mu_envelope envelope_for(mu_remote *remote, int rank, const mu_frame *frame) {
    return (mu_envelope){*frame, remote->peers[rank].frames_sent++, remote->ledger->rank};
}

static void send_by_link(mu_remote *remote, int rank, const mu_frame *frame, const void *payload) {
    mu_envelope envelope = envelope_for(remote, rank, frame);
    mu_link_send(remote, rank, &envelope, payload, mu_frame_payload_bytes(frame));
}

static bool is_host_data(const mu_frame *frame) {
    bool is_check = (frame->signature.flags & MU_ON_DEVICE) && frame->type == MU_FRAME_EAGER &&
                    frame->size <= LARGEST_CHECK;
    return frame->type <= MU_FRAME_OFFER && frame->size > 0 && !is_check;
}

static bool has_given_up_on_ucx(const mu_remote *remote, int rank) {
    return remote->start_error[0] || remote->peers[rank].connect_error;
}

static bool put_unconnected(mu_remote *remote, int rank, const mu_frame *frame,
                            const void *payload) {
    /* A CPU group connects for its barriers too, as UCX is faster than the control links. */
    if (is_host_data(frame) || remote->ucx || !remote->ledger->device.self)
        mu_handshake_start(remote, rank);
    if (is_host_data(frame)) {
        if (!has_given_up_on_ucx(remote, rank))
            return false;
        mu_handshake_report_slow_path(remote, rank);
    }
    send_by_link(remote, rank, frame, payload);
    return !remote->fault[0];
}

static bool note_work(mu_remote *remote, bool taken) {
    if (!taken)
        mu_remote_fault(remote, "out of memory");
    if (mu_ucx_is_busy(remote->ucx))
        mu_watcher_note_work(&remote->watch);
    return taken;
}

static bool put(mu_wire *wire, int rank, const mu_frame *frame, const void *payload) {
    mu_remote *remote = remote_of(wire);
    const mu_remote_peer *peer = &remote->peers[rank];
    /* A message for a rank that is closing stays pending, and the control plane then names that
     * rank. */
    if (MU_UNLIKELY(remote->halted || remote->fault[0] || peer->closing))
        return false;
    if (MU_UNLIKELY(!peer->connected))
        return put_unconnected(remote, rank, frame, payload);
    mu_envelope envelope = envelope_for(remote, rank, frame);
    return note_work(remote, mu_ucx_send(remote->ucx, rank, &envelope, payload));
}

static void push(mu_wire *wire, mu_message *message) {
    mu_remote *remote = remote_of(wire);
    remote->peers[message->peer].moving++;
    if (remote->peers[message->peer].connected)
        note_work(remote, mu_ucx_push(remote->ucx, message));
    else
        mu_link_push(remote, message);
}

static void pull(mu_wire *wire, mu_message *message) {
    mu_remote *remote = remote_of(wire);
    remote->peers[message->peer].moving++;
    if (remote->peers[message->peer].sends_data_by_link)
        mu_link_pull(remote, message);
    else
        note_work(remote, mu_ucx_pull(remote->ucx, message));
}

void mu_remote_finish(mu_remote *remote, mu_message *message) {
    int rank = message->peer;
    remote->peers[rank].moving--;
    mu_match_finish(message);
    mu_handshake_ack_close(remote, rank);
}

/* ---- Receiving ---- */

static bool is_well_formed(const mu_remote *remote, const mu_envelope *envelope, size_t bytes) {
    const mu_frame *frame = &envelope->frame;
    return envelope->sender >= 0 && envelope->sender < remote->ledger->size &&
           frame->type <= MU_FRAME_CLOSE && frame->type != MU_FRAME_LOAN &&
           frame->type != MU_FRAME_TAKEN && frame->context < MU_CONTEXT_COUNT &&
           mu_signature_is_valid(&frame->signature) && bytes == mu_frame_payload_bytes(frame) &&
           bytes <= MU_LARGEST_PAYLOAD;
}

static void refuse_frame(mu_remote *remote) {
    mu_remote_fault(remote, "a frame from another machine makes no sense; do all ranks run the "
                            "same version of muster?");
}

static uint64_t frame_key(int sender, uint32_t number) {
    return (uint64_t)sender << 32 | number;
}

/* False when out of memory. */
static bool put_in_order(mu_remote *remote, mu_packet *packet) {
    int sender = packet->envelope.sender;
    uint32_t *expected = &remote->peers[sender].frames_received;
    if (packet->envelope.number != *expected)
        return mu_queue_map_append(&remote->early, frame_key(sender, packet->envelope.number),
                                   &packet->link);
    for (mu_list *next = &packet->link; next;
         next = mu_queue_map_take(&remote->early, frame_key(sender, ++*expected)))
        mu_list_append(&remote->inbox, next);
    return true;
}

static void accept_frame(void *arg, const mu_envelope *envelope, const void *payload,
                         size_t bytes) {
    mu_remote *remote = arg;
    if (remote->halted)
        return;
    if (!is_well_formed(remote, envelope, bytes)) {
        refuse_frame(remote);
        return;
    }
    mu_packet *packet = mu_packet_pack(&remote->spare, envelope, payload);
    if (packet && put_in_order(remote, packet))
        return;
    free(packet);
    mu_remote_fault(remote, "out of memory");
}

void mu_remote_poll_and_unlock(mu_remote *remote) {
    mu_ledger_drain(remote->ledger);
    mu_ledger_unlock(remote->ledger);
    mu_ledger_wake(remote->ledger);
}

static void accept_by_link(mu_remote *remote, int peer, const char *note, size_t length) {
    mu_envelope envelope;
    if (length < sizeof envelope) {
        refuse_frame(remote);
        return;
    }
    memcpy(&envelope, note, sizeof envelope);
    envelope.sender = peer;
    const mu_frame *frame = &envelope.frame;
    const char *payload = note + sizeof envelope;
    size_t bytes = length - sizeof envelope;
    if (frame->type != MU_FRAME_CHUNK && frame->type != MU_FRAME_CHUNK_ACK) {
        remote->peers[peer].sends_data_by_link |= is_host_data(frame);
        accept_frame(remote, &envelope, payload, bytes);
    } else if (!mu_link_receive(remote, peer, frame, payload, bytes)) {
        refuse_frame(remote);
    }
}

static void receive_by_link(void *arg, int peer, const void *data, size_t length) {
    mu_remote *remote = arg;
    mu_ledger_lock(remote->ledger);
    /* Once the group has failed, the buffers are the program's again. */
    if (!remote->halted)
        accept_by_link(remote, peer, data, length);
    mu_remote_poll_and_unlock(remote);
}

/* Returns whether to go on. */
static bool deliver(mu_remote *remote, const mu_packet *packet) {
    const mu_envelope *envelope = &packet->envelope;
    mu_remote_peer *peer = &remote->peers[envelope->sender];
    if (envelope->frame.type < MU_FRAME_PRIVATE)
        return mu_match_deliver(remote->match, envelope->sender, &envelope->frame, packet->payload);
    if (envelope->frame.type == MU_FRAME_HELLO) {
        peer->said_hello = true;
        mu_handshake_start(remote, envelope->sender);
    } else {
        peer->closing = peer->owed_close_ack = peer->needs_no_more = true;
        mu_handshake_ack_close(remote, envelope->sender);
    }
    return true;
}

static bool deliver_inbox(mu_remote *remote) {
    bool moved = !mu_list_empty(&remote->inbox);
    for (bool more = true; more && !mu_list_empty(&remote->inbox);) {
        mu_packet *packet = mu_packet_at(remote->inbox.next);
        mu_list_remove(&packet->link);
        more = deliver(remote, packet);
        mu_packet_recycle(&remote->spare, packet);
    }
    return moved;
}

static bool poll_ucx(mu_remote *remote) {
    bool moved = mu_ucx_progress(remote->ucx);
    for (mu_message *message; (message = mu_ucx_take_finished(remote->ucx)); moved = true)
        mu_remote_finish(remote, message);
    mu_watcher_note_poll(&remote->watch);
    if (moved) {
        mu_watcher_note_work(&remote->watch);
        return true;
    }
    /* Only the watcher can wake a thread that is going to sleep on this group. */
    return !remote->watch.armed && mu_ledger_has_sleeper(remote->ledger) && !mu_remote_arm(remote);
}

static bool poll_remote(mu_wire *wire) {
    mu_remote *remote = remote_of(wire);
    if (MU_UNLIKELY(remote->fault[0])) {
        mu_fail_host(remote->ledger, MUSTER_ERR_SYSTEM, remote->fault);
        return true;
    }
    bool moved = remote->ucx && mu_list_empty(&remote->inbox) && poll_ucx(remote);
    return deliver_inbox(remote) || moved;
}

/* The control links tell a death from a broken path, and are given time to. */
static void note_break(void *arg, int rank, const char *cause) {
    mu_remote *remote = arg;
    bool known = rank != MUSTER_ANY_RANK;
    if (remote->halted || remote->symptom[0] ||
        (known && (remote->peers[rank].needs_no_more || mu_health_is_gone(remote->health, rank))))
        return;
    mu_text text = MU_TEXT(remote->symptom);
    mu_text_add(&text, "rank %d lost a UCX connection", mu_ledger_own_job_rank(remote->ledger));
    if (known)
        mu_text_add(&text, " to rank %d", mu_ledger_job_rank(remote->ledger, rank));
    mu_text_add(&text, ": %s", cause);
    mu_job_schedule(&remote->job);
}

/* ---- From start to end ---- */

muster_status mu_remote_create(mu_ledger *ledger, mu_health *health, mu_match *match,
                               mu_remote **remote) {
    mu_remote *self = *remote = calloc(1, sizeof *self + ledger->size * sizeof(mu_remote_peer));
    if (!self)
        return mu_out_of_memory();
    self->wire = (mu_wire){.name = "ucx",
                           .eager_limit = MU_LARGEST_PAYLOAD,
                           .put = put,
                           .push = push,
                           .pull = pull,
                           .poll = poll_remote};
    self->ledger = ledger;
    self->health = health;
    self->match = match;
    mu_list_init(&self->inbox);
    mu_packet_pool_init(&self->spare);
    self->events = (mu_ucx_events){self, accept_frame, note_break};
    return mu_ucx_job_init(self);
}

mu_wire *mu_remote_begin(mu_remote *remote) {
    mu_health_subscribe(remote->health, MU_TOPIC_HOST, receive_by_link, remote);
    mu_health_subscribe(remote->health, MU_TOPIC_UCX, mu_handshake_receive, remote);
    return &remote->wire;
}

const char *mu_remote_transport(mu_remote *remote, int peer) {
    mu_ledger_lock(remote->ledger);
    bool is_tried = remote->ucx_state == MU_UCX_TRIED;
    bool has_failed = has_given_up_on_ucx(remote, peer);
    mu_ledger_unlock(remote->ledger);
    if (has_failed || (!is_tried && mu_ucx_load(&remote->ledger->settings) != MUSTER_OK))
        return "tcp";
    return remote->wire.name;
}

static bool still_needs_us(const mu_remote *remote, int rank) {
    const mu_remote_peer *peer = &remote->peers[rank];
    return (peer->address_sent || peer->frames_sent > 0) && !peer->needs_no_more &&
           !remote->halted && !mu_health_is_gone(remote->health, rank);
}

/* With the lock, which it drops to sleep. False at the deadline. */
static bool await_close_ack(mu_remote *remote, int rank, int64_t deadline) {
    mu_ledger *ledger = remote->ledger;
    while (still_needs_us(remote, rank) && mu_now() < deadline) {
        uint32_t ticket = mu_event_count_prepare(ledger->wakeups);
        bool moved = ledger->host.poll(ledger->host.self);
        mu_ledger_unlock(ledger);
        if (!moved)
            mu_event_count_wait(ledger->wakeups, ticket,
                                MU_MIN(deadline, mu_now() + CHECK_PEERS_EVERY));
        mu_ledger_lock(ledger);
    }
    return !still_needs_us(remote, rank);
}

/* Closing a connection can discard what the peer has not read, whatever UCX's flush says. */
muster_status mu_remote_close(mu_remote *remote, int64_t deadline) {
    mu_ledger *ledger = remote->ledger;
    muster_status status = MUSTER_OK;
    mu_ledger_lock(ledger);
    bool was_running = !remote->halted;
    remote->closing = true;
    for (int rank = 0; rank < ledger->size; rank++) {
        if (still_needs_us(remote, rank))
            send_by_link(remote, rank, &(mu_frame){.type = MU_FRAME_CLOSE}, NULL);
    }
    for (int rank = 0; rank < ledger->size && status == MUSTER_OK; rank++) {
        if (!await_close_ack(remote, rank, deadline))
            status = mu_error(MUSTER_ERR_TIMEOUT,
                              "group %s: rank %d timed out while closing, as rank %d has not "
                              "received all that was sent to it",
                              ledger->label, mu_ledger_own_job_rank(ledger),
                              mu_ledger_job_rank(ledger, rank));
    }
    if (was_running && remote->halted)
        status = mu_ledger_report(ledger, NULL);
    mu_remote_halt(remote);
    mu_ledger_unlock(ledger);
    mu_remote_await_halt(remote);
    return status;
}

void mu_remote_destroy(mu_remote *remote) {
    if (!remote)
        return;
    for (mu_remote_peer *peer = remote->peers; peer < remote->peers + remote->ledger->size;
         peer++) {
        free(peer->address);
        free(peer->connect_error);
        free(peer->link_flows);
    }
    mu_queue_map_drain(&remote->early, &remote->inbox);
    mu_packets_free(&remote->inbox);
    mu_packet_pool_free(&remote->spare);
    mu_buffer_free(&remote->link_note);
    free(remote);
}
