#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "host/mismatch.h"
#include "host/network/remote_state.h"
#include "host/ucx/api.h"

#include <stdio.h>
#include <stdlib.h>

/* A peer's death or closing rings no bell, so a closing rank looks this often. */
#define LOOK_FOR_LEAVERS (5 * MU_MS)
#define TIME_TO_JOIN MU_SECOND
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
    struct {
        mu_envelope envelope;
        char payload[LARGEST_CHECK];
    } note = {envelope_for(remote, rank, frame), {0}};
    size_t bytes = mu_frame_payload_bytes(frame);
    if (payload && bytes > 0)
        memcpy(note.payload, payload, bytes);
    mu_health_send(remote->health, rank, MU_TOPIC_HOST, &note, sizeof note.envelope + bytes);
}

static bool needs_ucx(const mu_frame *frame) {
    bool is_check = (frame->signature.flags & MU_ON_DEVICE) && frame->type == MU_FRAME_EAGER &&
                    frame->size <= LARGEST_CHECK;
    return frame->type <= MU_FRAME_OFFER && frame->size > 0 && !is_check;
}

static bool put_unconnected(mu_remote *remote, int rank, const mu_frame *frame,
                            const void *payload) {
    const mu_remote_peer *peer = &remote->peers[rank];
    if (needs_ucx(frame) || remote->ucx)
        mu_greeting_want(remote, rank);
    if (!needs_ucx(frame)) {
        send_by_link(remote, rank, frame, payload);
        return true;
    }
    if (remote->obstacle[0])
        mu_remote_fault(remote, "%s", remote->obstacle);
    else if (peer->obstacle)
        mu_remote_fault(remote, "no data can go to rank %d: %s", rank, peer->obstacle);
    return false;
}

static bool note_work(mu_remote *remote, bool taken) {
    if (!taken)
        mu_remote_fault(remote, "out of memory");
    if (mu_ucx_is_busy(remote->ucx))
        mu_watcher_note_work(&remote->watcher);
    return taken;
}

static bool put(mu_wire *wire, int rank, const mu_frame *frame, const void *payload) {
    mu_remote *remote = remote_of(wire);
    const mu_remote_peer *peer = &remote->peers[rank];
    /* A message for a rank that is leaving stays pending, and the watchdog has the words for it. */
    if (MU_UNLIKELY(remote->halted || remote->fault[0] || peer->leaving))
        return false;
    if (MU_UNLIKELY(!peer->connected))
        return put_unconnected(remote, rank, frame, payload);
    mu_envelope envelope = envelope_for(remote, rank, frame);
    return note_work(remote, mu_ucx_send(remote->ucx, rank, &envelope, payload));
}

static void push(mu_wire *wire, mu_message *message) {
    mu_remote *remote = remote_of(wire);
    remote->peers[message->peer].moving++;
    note_work(remote, mu_ucx_push(remote->ucx, message));
}

static void pull(mu_wire *wire, mu_message *message) {
    mu_remote *remote = remote_of(wire);
    remote->peers[message->peer].moving++;
    note_work(remote, mu_ucx_pull(remote->ucx, message));
}

/* ---- Receiving ---- */

static bool is_well_formed(const mu_remote *remote, const mu_envelope *envelope, size_t bytes) {
    const mu_frame *frame = &envelope->frame;
    return envelope->sender >= 0 && envelope->sender < remote->ledger->size &&
           frame->type <= MU_FRAME_FAREWELL && frame->context < MU_CONTEXT_COUNT &&
           mu_signature_is_valid(&frame->signature) && bytes == mu_frame_payload_bytes(frame) &&
           bytes <= MU_LARGEST_PAYLOAD;
}

static uint64_t frame_key(int sender, uint32_t number) {
    return (uint64_t)sender << 32 | number;
}

/* False when out of memory. */
static bool put_in_order(mu_remote *remote, mu_parcel *parcel) {
    int sender = parcel->envelope.sender;
    uint32_t *expected = &remote->peers[sender].frames_received;
    if (parcel->envelope.number != *expected)
        return mu_queue_map_append(&remote->early, frame_key(sender, parcel->envelope.number),
                                   &parcel->link);
    for (mu_list *next = &parcel->link; next;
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
        mu_remote_fault(remote, "a frame from another machine makes no sense; do all ranks run the "
                                "same version of muster?");
        return;
    }
    mu_parcel *parcel = mu_parcel_pack(&remote->spare, envelope, payload);
    if (parcel && put_in_order(remote, parcel))
        return;
    free(parcel);
    mu_remote_fault(remote, "out of memory");
}

void mu_remote_settle_and_unlock(mu_remote *remote) {
    mu_ledger_drain(remote->ledger);
    mu_ledger_unlock(remote->ledger);
    mu_ledger_wake(remote->ledger);
}

static void receive_by_link(void *arg, int peer, const void *data, size_t length) {
    mu_remote *remote = arg;
    mu_envelope envelope = {.sender = -1};
    size_t head = MU_MIN(length, sizeof envelope);
    memcpy(&envelope, data, head);
    envelope.sender = head == sizeof envelope && !needs_ucx(&envelope.frame) ? peer : -1;
    mu_ledger_lock(remote->ledger);
    accept_frame(remote, &envelope, (const char *)data + head, length - head);
    mu_remote_settle_and_unlock(remote);
}

/* Returns whether to go on. */
static bool deliver(mu_remote *remote, const mu_parcel *parcel) {
    const mu_envelope *envelope = &parcel->envelope;
    mu_remote_peer *peer = &remote->peers[envelope->sender];
    if (envelope->frame.type < MU_FRAME_PRIVATE)
        return mu_match_deliver(remote->match, envelope->sender, &envelope->frame, parcel->payload);
    if (envelope->frame.type == MU_FRAME_KNOCK) {
        peer->knocked = true;
        mu_greeting_want(remote, envelope->sender);
    } else {
        peer->leaving = peer->owed_leave = peer->let_us_go = true;
        mu_greeting_let_go(remote, envelope->sender);
    }
    return true;
}

static bool deliver_inbox(mu_remote *remote) {
    bool moved = !mu_list_empty(&remote->inbox);
    for (bool more = true; more && !mu_list_empty(&remote->inbox);) {
        mu_parcel *parcel = mu_parcel_at(remote->inbox.next);
        mu_list_remove(&parcel->link);
        more = deliver(remote, parcel);
        mu_parcel_recycle(&remote->spare, parcel);
    }
    return moved;
}

static bool poll_ucx(mu_remote *remote) {
    bool moved = mu_ucx_progress(remote->ucx);
    for (mu_message *message; (message = mu_ucx_take_finished(remote->ucx)); moved = true) {
        int rank = message->peer;
        remote->peers[rank].moving--;
        mu_match_finish(message);
        mu_greeting_let_go(remote, rank);
    }
    mu_watcher_note_poll(remote, moved);
    return moved;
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
        (known && (remote->peers[rank].let_us_go || mu_health_is_gone(remote->health, rank))))
        return;
    mu_text text = MU_TEXT(remote->symptom);
    mu_text_add(&text, "rank %d lost a UCX connection", remote->ledger->rank);
    if (known)
        mu_text_add(&text, " to rank %d", rank);
    mu_text_add(&text, ": %s", cause);
    mu_watcher_summon(&remote->watcher);
}

/* ---- From start to end ---- */

void mu_remote_start_ucx(mu_remote *remote) {
    mu_ledger *ledger = remote->ledger;
    mu_ucx *ucx = NULL;
    muster_status status =
        mu_ucx_open(ledger, &mu_health_card(remote->health, ledger->rank)->address,
                    (mu_ucx_events){remote, accept_frame, note_break}, &ucx);
    mu_ledger_lock(ledger);
    remote->tried_ucx = true;
    if (status != MUSTER_OK)
        snprintf(remote->obstacle, sizeof remote->obstacle, "%s", muster_last_error());
    if (remote->halted)
        mu_ucx_close(ucx);
    else
        remote->ucx = ucx;
    for (int rank = 0; rank < ledger->size && !remote->halted; rank++) {
        if (remote->peers[rank].wanted)
            mu_greeting_want(remote, rank);
    }
    mu_ledger_unlock(ledger);
}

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
    mu_parcel_pool_init(&self->spare);
    self->watcher.wake_fd = mu_event_open();
    if (self->watcher.wake_fd < 0)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot create an eventfd");
    if (!ledger->device.self)
        mu_remote_start_ucx(self);
    return MUSTER_OK;
}

mu_wire *mu_remote_begin(mu_remote *remote) {
    if (remote->ucx)
        mu_watcher_start(remote);
    mu_health_subscribe(remote->health, MU_TOPIC_HOST, receive_by_link, remote);
    mu_health_subscribe(remote->health, MU_TOPIC_UCX, mu_greeting_receive, remote);
    return &remote->wire;
}

const char *mu_remote_transport(const mu_remote *remote, int peer) {
    bool has_ucx = remote->tried_ucx ? !remote->obstacle[0]
                                     : mu_ucp_load(&remote->ledger->settings) == MUSTER_OK;
    return has_ucx && !remote->peers[peer].obstacle ? remote->wire.name : "none";
}

void mu_remote_halt(mu_remote *remote) {
    remote->halted = true;
    mu_ucx_close(remote->ucx);
    remote->ucx = NULL;
    mu_watcher_summon(&remote->watcher);
}

static bool is_holding_us(const mu_remote *remote, int rank) {
    const mu_remote_peer *peer = &remote->peers[rank];
    return (peer->greeted || peer->frames_sent > 0) && !peer->let_us_go && !remote->halted &&
           !mu_health_is_gone(remote->health, rank);
}

/* With the lock, which it drops to sleep; other threads poll. False at the deadline. */
static bool await_leave(mu_remote *remote, int rank, int64_t deadline) {
    mu_ledger *ledger = remote->ledger;
    while (is_holding_us(remote, rank) && mu_now() < deadline) {
        uint32_t ticket = mu_bell_arm(ledger->bell);
        mu_ledger_unlock(ledger);
        mu_bell_sleep(ledger->bell, ticket, MU_MIN(deadline, mu_now() + LOOK_FOR_LEAVERS));
        mu_ledger_lock(ledger);
    }
    return !is_holding_us(remote, rank);
}

/* Closing a connection can discard what the peer has not read, whatever UCX's flush says. */
muster_status mu_remote_close(mu_remote *remote, int64_t deadline) {
    mu_ledger *ledger = remote->ledger;
    muster_status status = MUSTER_OK;
    mu_ledger_lock(ledger);
    bool was_running = !remote->halted;
    remote->closing = true;
    for (int rank = 0; rank < ledger->size; rank++) {
        if (is_holding_us(remote, rank))
            send_by_link(remote, rank, &(mu_frame){.type = MU_FRAME_FAREWELL}, NULL);
    }
    for (int rank = 0; rank < ledger->size && status == MUSTER_OK; rank++) {
        if (!await_leave(remote, rank, deadline))
            status = mu_error(MUSTER_ERR_TIMEOUT,
                              "group %s: rank %d timed out while closing, as rank %d has not "
                              "received all that was sent to it",
                              ledger->label, ledger->rank, rank);
    }
    if (was_running && remote->halted)
        status = mu_ledger_report(ledger, NULL);
    mu_remote_halt(remote);
    mu_ledger_unlock(ledger);
    mu_thread_join_until(&remote->watcher.thread, MU_MAX(deadline, mu_now() + TIME_TO_JOIN));
    return status;
}

void mu_remote_destroy(mu_remote *remote) {
    if (!remote)
        return;
    remote->halted = true;
    mu_ucx_close(remote->ucx);
    for (mu_remote_peer *peer = remote->peers; peer < remote->peers + remote->ledger->size;
         peer++) {
        free(peer->address);
        free(peer->obstacle);
    }
    mu_queue_map_drain(&remote->early, &remote->inbox);
    mu_parcels_free(&remote->inbox);
    mu_parcel_pool_free(&remote->spare);
    mu_fd_close(&remote->watcher.wake_fd);
    free(remote);
}
