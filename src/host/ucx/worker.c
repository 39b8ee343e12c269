#include "host/ucx/worker.h"

#include "base/error.h"
#include "host/ucx/api.h"
#include "host/ucx/context.h"

#include <stdlib.h>

#define FRAME_TAG UINT64_MAX
enum { SLOTS = 4, TICKET_BITS = 32, MOST_PASSES_TO_CLOSE = 1000 };

typedef struct mu_ucx_peer {
    mu_ucx *ucx;
    void *endpoint;
} mu_ucx_peer;

/* A receive that stands ready for a frame from anybody. UCX keeps those that find none. */
typedef struct slot {
    mu_ucx *ucx;
    void *request; /* NULL while it is being opened */
    bool filled;
    struct {
        mu_envelope envelope;
        char payload[MU_LARGEST_PAYLOAD];
    } frame;
} slot;

_Static_assert(offsetof(mu_packet, payload) == offsetof(mu_packet, envelope) + sizeof(mu_envelope),
               "a packet goes as one run of bytes");

struct mu_ucx {
    mu_ucx_context *context;
    void *worker;
    void *address;
    size_t address_length;
    int event_fd;
    int rank;
    int size;
    bool closing;
    mu_ucx_events events;
    mu_list busy; /* packets that UCX has */
    mu_packet_pool spare;
    mu_list finished; /* messages */
    slot slots[SLOTS];
    mu_ucx_peer peers[];
};

static void report(mu_ucx *ucx, int peer, mu_ucs_status status) {
    if (!ucx->closing)
        ucx->events.broke(ucx->events.arg, peer, mu_ucp.ucs_status_string(status));
}

static void report_peer(mu_ucx_peer *peer, mu_ucs_status status) {
    report(peer->ucx, (int)(peer - peer->ucx->peers), status);
}

static void on_slot_filled(void *request, mu_ucs_status status, const void *info, void *arg);

/* A frame that UCX has kept fills the slot within this call. */
static void open_slot(slot *in) {
    mu_ucx *ucx = in->ucx;
    mu_ucp_request_param param = {.op_attr_mask = MU_UCP_OP_CALLBACK | MU_UCP_OP_USER_DATA |
                                                  MU_UCP_OP_ALWAYS_A_REQUEST |
                                                  MU_UCP_OP_MEMORY_TYPE,
                                  .cb.recv = on_slot_filled,
                                  .user_data = in,
                                  .memory_type = MU_UCS_MEMORY_HOST};
    while (!in->request) {
        in->filled = false;
        void *request = mu_ucp.ucp_tag_recv_nbx(ucx->worker, &in->frame, sizeof in->frame,
                                                FRAME_TAG, UINT64_MAX, &param);
        if (mu_ucs_status_of(request) != MU_UCS_IN_PROGRESS) {
            report(ucx, MUSTER_ANY_RANK, mu_ucs_status_of(request));
            return;
        }
        if (in->filled)
            mu_ucp.ucp_request_free(request);
        else
            in->request = request;
    }
}

/* The slot opens again at once, as UCX takes a whole segment to keep a frame that finds none. */
static void on_slot_filled(void *request, mu_ucs_status status, const void *info, void *arg) {
    slot *in = arg;
    mu_ucx *ucx = in->ucx;
    size_t length = status == MU_UCS_OK ? ((const mu_ucp_tag_recv_info *)info)->length : 0;
    if (ucx->closing)
        return;
    if (status != MU_UCS_OK)
        report(ucx, MUSTER_ANY_RANK, status);
    else if (length >= sizeof(mu_envelope))
        ucx->events.arrived(ucx->events.arg, &in->frame.envelope, in->frame.payload,
                            length - sizeof(mu_envelope));
    in->filled = true;
    if (in->request) {
        in->request = NULL;
        mu_ucp.ucp_request_free(request);
        open_slot(in);
    }
}

static muster_status start_worker(mu_ucx *ucx) {
    mu_ucs_status status = mu_ucp.ucp_worker_get_efd(ucx->worker, &ucx->event_fd);
    if (status == MU_UCS_OK)
        status = mu_ucp.ucp_worker_get_address(ucx->worker, &ucx->address, &ucx->address_length);
    MU_TRY(mu_ucp_check(status, "create a worker"));
    for (slot *in = ucx->slots; in < ucx->slots + SLOTS; in++) {
        in->ucx = ucx;
        open_slot(in);
    }
    return MUSTER_OK;
}

muster_status mu_ucx_open(const mu_ledger *ledger, const mu_address *interface,
                          mu_ucx_events events, mu_ucx **ucx) {
    mu_ucx *self = *ucx = calloc(1, sizeof *self + ledger->size * sizeof(mu_ucx_peer));
    if (!self)
        return mu_out_of_memory();
    self->rank = ledger->rank;
    self->size = ledger->size;
    self->events = events;
    mu_list_init(&self->busy);
    mu_packet_pool_init(&self->spare);
    mu_list_init(&self->finished);
    muster_status status =
        mu_ucx_worker_create(&ledger->settings, interface, &self->context, &self->worker);
    if (status == MUSTER_OK)
        status = start_worker(self);
    if (status != MUSTER_OK) {
        mu_ucx_close(self);
        *ucx = NULL;
    }
    return status;
}

const void *mu_ucx_address(const mu_ucx *ucx, size_t *length) {
    *length = ucx->address_length;
    return ucx->address;
}

static mu_ucx_peer *peer_at(mu_ucx *ucx, int rank) {
    ucx->peers[rank].ucx = ucx;
    return &ucx->peers[rank];
}

static void on_endpoint_error(void *arg, void *endpoint, mu_ucs_status status) {
    (void)endpoint;
    report_peer(arg, status);
}

muster_status mu_ucx_connect(mu_ucx *ucx, int peer, const void *address) {
    mu_ucx_peer *other = peer_at(ucx, peer);
    mu_ucp_ep_params params = {.field_mask =
                                   MU_UCP_EP_ADDRESS | MU_UCP_EP_ERR_MODE | MU_UCP_EP_ERR_HANDLER,
                               .address = address,
                               .err_mode = MU_UCP_ERR_MODE_PEER,
                               .err_handler = {on_endpoint_error, other}};
    return mu_ucp_check(mu_ucp.ucp_ep_create(ucx->worker, &params, &other->endpoint), "connect");
}

/* ---- Requests ---- */

static void conclude(mu_packet *packet, mu_ucs_status status) {
    mu_ucx *ucx = packet->peer->ucx;
    mu_list_remove(&packet->link);
    mu_packet_recycle(&ucx->spare, packet);
    if (status != MU_UCS_OK)
        report_peer(packet->peer, status);
    else if (packet->message && !ucx->closing) /* by then the message may be gone */
        mu_list_append(&ucx->finished, &packet->message->link);
}

static void on_sent(void *request, mu_ucs_status status, void *packet) {
    conclude(packet, status);
    mu_ucp.ucp_request_free(request);
}

static void on_received(void *request, mu_ucs_status status, const void *info, void *packet) {
    (void)info;
    on_sent(request, status, packet);
}

static mu_ucp_request_param prepare(mu_ucx *ucx, mu_packet *packet, int peer, mu_message *message) {
    packet->peer = peer_at(ucx, peer);
    packet->message = message;
    packet->receives = false;
    mu_list_append(&ucx->busy, &packet->link);
    return (mu_ucp_request_param){.op_attr_mask = MU_UCP_OP_CALLBACK | MU_UCP_OP_USER_DATA |
                                                  MU_UCP_OP_MEMORY_TYPE,
                                  .cb.send = on_sent,
                                  .user_data = packet,
                                  .memory_type = MU_UCS_MEMORY_HOST};
}

static void track(mu_packet *packet, void *result) {
    packet->request = result;
    if (mu_ucs_status_of(result) != MU_UCS_IN_PROGRESS)
        conclude(packet, mu_ucs_status_of(result));
}

bool mu_ucx_send(mu_ucx *ucx, int peer, const mu_envelope *envelope, const void *payload) {
    mu_packet *packet = mu_packet_pack(&ucx->spare, envelope, payload);
    if (!packet)
        return false;
    mu_ucp_request_param param = prepare(ucx, packet, peer, NULL);
    size_t bytes = sizeof *envelope + mu_frame_payload_bytes(&envelope->frame);
    track(packet, mu_ucp.ucp_tag_send_nbx(packet->peer->endpoint, &packet->envelope, bytes,
                                          FRAME_TAG, &param));
    return true;
}

static uint64_t tag_of(int sender, const mu_message *message) {
    return (uint64_t)sender << TICKET_BITS | (uint32_t)message->ticket;
}

static mu_packet *empty_packet(mu_ucx *ucx) {
    return mu_packet_pack(&ucx->spare, &(mu_envelope){0}, NULL);
}

bool mu_ucx_push(mu_ucx *ucx, mu_message *message) {
    mu_packet *packet = empty_packet(ucx);
    if (!packet)
        return false;
    mu_ucp_request_param param = prepare(ucx, packet, message->peer, message);
    track(packet, mu_ucp.ucp_tag_send_nbx(packet->peer->endpoint, message->data, message->bytes,
                                          tag_of(ucx->rank, message), &param));
    return true;
}

bool mu_ucx_pull(mu_ucx *ucx, mu_message *message) {
    mu_packet *packet = empty_packet(ucx);
    if (!packet)
        return false;
    mu_ucp_request_param param = prepare(ucx, packet, message->peer, message);
    param.cb.recv = on_received;
    packet->receives = true;
    track(packet, mu_ucp.ucp_tag_recv_nbx(ucx->worker, message->data, message->bytes,
                                          tag_of(message->peer, message), UINT64_MAX, &param));
    return true;
}

bool mu_ucx_is_busy(const mu_ucx *ucx) {
    return !mu_list_empty(&ucx->busy) || !mu_list_empty(&ucx->finished);
}

bool mu_ucx_progress(mu_ucx *ucx) {
    return mu_ucp.ucp_worker_progress(ucx->worker) > 0;
}

mu_message *mu_ucx_take_finished(mu_ucx *ucx) {
    if (mu_list_empty(&ucx->finished))
        return NULL;
    mu_message *message = MU_CONTAINER(ucx->finished.next, mu_message, link);
    mu_list_remove(&message->link);
    return message;
}

int mu_ucx_event_fd(const mu_ucx *ucx) {
    return ucx->event_fd;
}

bool mu_ucx_arm(mu_ucx *ucx) {
    mu_ucs_status status = mu_ucp.ucp_worker_arm(ucx->worker);
    if (status != MU_UCS_OK && status != MU_UCS_BUSY)
        report(ucx, MUSTER_ANY_RANK, status);
    return status == MU_UCS_OK;
}

/* ---- Closing ---- */

/* A receive that nothing has matched belongs to no endpoint, and must be cancelled. The rest end
 * with their endpoint. */
static void cut_off(mu_ucx *ucx) {
    mu_ucp_request_param force = {.op_attr_mask = MU_UCP_OP_FLAGS, .flags = MU_UCP_CLOSE_FORCE};
    ucx->closing = true;
    MU_LIST_EACH(node, &ucx->busy) {
        if (mu_packet_at(node)->receives)
            mu_ucp.ucp_request_cancel(ucx->worker, mu_packet_at(node)->request);
    }
    for (slot *in = ucx->slots; in < ucx->slots + SLOTS; in++) {
        if (in->request) {
            mu_ucp.ucp_request_cancel(ucx->worker, in->request);
            mu_ucp.ucp_request_free(in->request);
        }
    }
    for (mu_ucx_peer *peer = ucx->peers; peer < ucx->peers + ucx->size; peer++) {
        void *request = peer->endpoint ? mu_ucp.ucp_ep_close_nbx(peer->endpoint, &force) : NULL;
        if (mu_ucs_status_of(request) == MU_UCS_IN_PROGRESS)
            mu_ucp.ucp_request_free(request);
    }
    for (int pass = 0; pass < MOST_PASSES_TO_CLOSE; pass++) {
        if (!mu_ucx_progress(ucx) && mu_list_empty(&ucx->busy))
            break;
    }
    MU_LIST_EACH(node, &ucx->busy) {
        mu_ucp.ucp_request_free(mu_packet_at(node)->request);
    }
}

/* UCX cannot cancel a receive that is half done. Only the end of the worker stops that one. */
void mu_ucx_close(mu_ucx *ucx) {
    mu_lock_assert_may_block();
    if (ucx->address)
        mu_ucp.ucp_worker_release_address(ucx->worker, ucx->address);
    if (ucx->worker) {
        cut_off(ucx);
        mu_ucx_worker_destroy(ucx->context, ucx->worker);
    }
    mu_packets_free(&ucx->busy);
    mu_packet_pool_free(&ucx->spare);
    free(ucx);
}
