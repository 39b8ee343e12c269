#include "host/host.h"

#include "base/error.h"
#include "host/network/collectives.h"
#include "host/network/remote.h"
#include "host/shm/channels.h"
#include "host/shm/coll.h"
#include "host/shm/sentinel.h"

#include <stdlib.h>

struct mu_host {
    mu_ledger *ledger;
    mu_health *health;
    mu_match *match;
    mu_wire *channels;
    bool running; /* from when all have formed until the group fails or closes */
    /* Collectives run one at a time, in order: the announced ones, then the waiting ones. */
    mu_list announced;
    mu_list waiting;
    mu_list deferred; /* behind those, from the first that the device backend holds back */
    mu_op *current;
    mu_shm_coll coll;
    mu_segment segment;
    mu_views views;
    mu_sentinel sentinel;
    /* If the group spans machines, these take the place of `coll`. */
    mu_remote *remote;
    mu_wire *remote_wire; /* from when it runs */
    mu_collectives *collectives;
};

static mu_op *first_of(const mu_list *queue) {
    return MU_CONTAINER(queue->next, mu_op, host.link);
}

static void announce_waiting(mu_host *host) {
    while (!mu_list_empty(&host->waiting)) {
        mu_op *op = first_of(&host->waiting);
        if (!mu_shm_coll_is_signature_only(op) || !mu_shm_coll_is_signature_only(host->current) ||
            !mu_shm_coll_announce(&host->coll, op))
            return;
        mu_list_remove(&op->host.link);
        mu_list_append(&host->announced, &op->host.link);
    }
}

static void start_collective(mu_host *host, mu_op *op) {
    host->current = op;
    mu_shm_coll_start(&host->coll, op, op, mu_op_out_bytes(op));
}

static void start_next_collective(mu_host *host) {
    mu_list *queue = mu_list_empty(&host->announced) ? &host->waiting : &host->announced;
    if (mu_list_empty(queue))
        return;
    mu_op *op = first_of(queue);
    mu_list_remove(&op->host.link);
    start_collective(host, op);
    announce_waiting(host);
}

static bool advance_collectives(mu_host *host) {
    bool moved = false;
    while (host->current && mu_shm_coll_advance(&host->coll)) {
        moved = true;
        if (host->coll.op)
            break;
        mu_op *op = host->current;
        host->current = NULL;
        mu_message_set_finished(&op->host);
        mu_ledger_finish_part(op);
        start_next_collective(host);
        if (host->current && !mu_shm_coll_is_signature_only(host->current))
            break;
    }
    mu_shm_coll_notify(&host->coll);
    return moved;
}

static inline void submit_collective(mu_host *host, mu_op *op) {
    if (MU_UNLIKELY(host->remote_wire)) {
        mu_list_append(&host->waiting, &op->host.link);
    } else if (host->running && !host->current) {
        start_collective(host, op);
    } else {
        mu_list_append(&host->waiting, &op->host.link);
        if (host->running)
            announce_waiting(host);
    }
}

static inline bool may_compare(const mu_op *op) {
    const mu_engine *device = &op->ledger->device;
    return !mu_op_on_device(op) || !device->may_compare || device->may_compare(device->self, op);
}

static void submit_deferred(mu_host *host) {
    while (host->running && !mu_list_empty(&host->deferred) &&
           may_compare(first_of(&host->deferred))) {
        mu_op *op = first_of(&host->deferred);
        mu_list_remove(&op->host.link);
        submit_collective(host, op);
    }
}

static bool poll_host(void *self) {
    mu_host *host = self;
    if (MU_UNLIKELY(!mu_list_empty(&host->deferred)))
        submit_deferred(host);
    if (MU_UNLIKELY(!host->running))
        return false;
    bool moved = advance_collectives(host);
    if (MU_UNLIKELY(!host->running))
        return true;
    moved |= host->channels->poll(host->channels);
    return (host->running && mu_match_poll(host->match)) || moved;
}

static bool poll_across_machines(void *self) {
    mu_host *host = self;
    if (MU_UNLIKELY(!mu_list_empty(&host->deferred)))
        submit_deferred(host);
    /* Polling UCX can cost a system call, which a caller that is done need not wait for. */
    if (host->running && mu_collectives_advance(host->collectives, &host->waiting))
        return true;
    bool moved = host->running && host->channels->poll(host->channels);
    moved |= host->running && host->remote_wire->poll(host->remote_wire);
    return (host->running && mu_match_poll(host->match)) || moved;
}

/* Shared memory moves only when polled, so it touches no buffer after this. */
static void stop_running(void *self) {
    mu_host *host = self;
    host->running = false;
    if (host->remote_wire)
        mu_remote_halt(host->remote);
}

/* NULL unless the group spans machines, and has formed. */
static mu_remote *remote_if_begun(mu_host *host) {
    mu_ledger_lock(host->ledger);
    mu_remote *remote = host->remote_wire ? host->remote : NULL;
    mu_ledger_unlock(host->ledger);
    return remote;
}

static void await_halt(void *self) {
    mu_remote *remote = remote_if_begun(self);
    if (remote)
        mu_remote_await_halt(remote);
}

muster_status mu_host_create(mu_ledger *ledger, mu_health *health, mu_host **host) {
    mu_host *self = *host = calloc(1, sizeof *self);
    if (!self)
        return mu_out_of_memory();
    self->ledger = ledger;
    self->health = health;
    mu_list_init(&self->announced);
    mu_list_init(&self->waiting);
    mu_list_init(&self->deferred);
    ledger->host = (mu_engine){
        .self = self, .poll = poll_host, .fail = stop_running, .before_error = await_halt};
    self->match = mu_match_create(ledger, health);
    return self->match ? MUSTER_OK : mu_out_of_memory();
}

muster_status mu_host_form(mu_host *host) {
    MU_TRY(mu_segment_join(&host->segment, host->ledger, host->health));
    MU_TRY(mu_views_init(&host->views, &host->segment, host->ledger));
    MU_TRY(mu_shm_coll_init(&host->coll, &host->views, host->health));
    MU_TRY(mu_sentinel_start(&host->sentinel, &host->segment, host->health));
    if (host->segment.count < host->ledger->size) {
        MU_TRY(mu_collectives_create(host->ledger, host->health, host->match, &host->collectives));
        MU_TRY(mu_remote_create(host->ledger, host->health, host->match, &host->remote));
    }
    host->channels = mu_channels_create(&host->views, host->match);
    return host->channels ? MUSTER_OK : mu_out_of_memory();
}

const mu_segment *mu_host_segment(const mu_host *host) {
    return &host->segment;
}

static void begin_across_machines(mu_host *host) {
    host->remote_wire = mu_remote_begin(host->remote);
    for (int rank = 0; rank < host->ledger->size; rank++) {
        if (!mu_match_wire(host->match, rank))
            mu_match_set_wire(host->match, rank, host->remote_wire);
    }
    host->ledger->host.poll = poll_across_machines;
}

void mu_host_begin(mu_host *host) {
    mu_ledger *ledger = host->ledger;
    const mu_segment *segment = &host->segment;
    for (int index = 0; index < segment->count; index++)
        mu_match_set_wire(host->match, segment->ranks[index], host->channels);
    if (ledger->failure.own_flag)
        *mu_segment_failed_flag(segment) = 1;
    ledger->failure.machine_flag = mu_segment_failed_flag(segment);
    ledger->wakeups = &mu_segment_head(segment, segment->index)->wakeups;
    mu_event_count_notify(&ledger->own_wakeups);
    host->running = true;
    if (host->remote)
        begin_across_machines(host);
    else
        start_next_collective(host);
    mu_match_start(host->match);
    mu_host_poll(host);
}

muster_status mu_host_close(mu_host *host, int64_t deadline) {
    mu_remote *remote = remote_if_begun(host);
    muster_status status = remote ? mu_remote_close(remote, deadline) : MUSTER_OK;
    mu_ledger_lock(host->ledger);
    stop_running(host);
    mu_ledger_unlock(host->ledger);
    mu_sentinel_stop(&host->sentinel);
    if (host->ledger->formed)
        mu_views_close(&host->views, deadline);
    return status;
}

void mu_host_destroy(mu_host *host) {
    if (!host)
        return;
    mu_sentinel_stop(&host->sentinel); /* if the forming outlasted the close */
    mu_remote_destroy(host->remote);
    mu_collectives_destroy(host->collectives);
    free(host->channels);
    mu_shm_coll_free(&host->coll);
    mu_views_free(&host->views);
    mu_segment_free(&host->segment);
    mu_match_destroy(host->match);
    free(host);
}

static void submit_transfer(mu_host *host, mu_op *op) {
    bool sends = op->signature.kind == MU_SEND;
    mu_message *message = &op->host;
    message->op = op;
    message->peer = op->peer;
    if (mu_op_on_device(op)) {
        message->context = MU_CONTEXT_DEVICE;
    } else {
        message->context = MU_CONTEXT_TRANSFER;
        message->data = sends ? (char *)op->in : op->out;
        message->bytes = op->signature.count * mu_op_element_size(op);
    }
    if (sends)
        mu_match_send(host->match, message);
    else if (MU_LIKELY(op->signature.kind == MU_RECV))
        mu_match_recv(host->match, message);
    else
        mu_match_peek(host->match, message);
}

void mu_host_submit(mu_host *host, mu_op *op) {
    if (mu_kind_is_transfer(op->signature.kind))
        submit_transfer(host, op);
    else if (MU_LIKELY(mu_list_empty(&host->deferred) && may_compare(op)))
        submit_collective(host, op);
    else
        mu_list_append(&host->deferred, &op->host.link);
}

void mu_host_poll(mu_host *host) {
    host->ledger->host.poll(host);
}

const char *mu_host_transport(mu_host *host, int peer) {
    if (peer == host->ledger->rank)
        return "self";
    mu_ledger_lock(host->ledger);
    const mu_wire *wire = mu_match_wire(host->match, peer);
    bool is_remote = wire && wire == host->remote_wire;
    mu_ledger_unlock(host->ledger);
    if (is_remote)
        return mu_remote_transport(host->remote, peer);
    return wire ? wire->name : "none";
}

uint64_t mu_host_reads_in_place(mu_host *host) {
    mu_ledger_lock(host->ledger);
    uint64_t reads = host->views.reads;
    mu_ledger_unlock(host->ledger);
    return reads;
}
