/* Small sends go on their stream without waiting for their receive.
 *
 * The sender copies each into the next slot of a ring in its own memory, and notes its tag. Once
 * the host backend has matched the two calls, the receiver takes the oldest slot with that tag. A
 * send that is matched while its slot is still taken is an ordinary exchange instead, so a full
 * ring holds up no other tag. */
#include "gpu/ipc/state.h"

#define SLOT_BYTES (32 * MU_KIB)

size_t mu_ipc_buffered_bytes = SLOT_BYTES;

/* Sends are numbered from 1. Each end's counter for a slot holds the last that it has copied. */
static int slot_of(uint64_t number) {
    return (int)(number % MU_IPC_SLOTS);
}

static uint64_t promised_by(const mu_team *team, int member, int slot) {
    return mu_team_area(team, member)->promised[MU_SLOT_COUNTER(slot)];
}

bool mu_team_has_free_slot(const mu_team *team) {
    int slot = slot_of(team->buffered + 1);
    return promised_by(team, MU_RECEIVER, slot) == promised_by(team, MU_SENDER, slot);
}

bool mu_ipc_is_small_send(const mu_task *task) {
    return task->lane->kind == MU_LANE_SEND && !task->use.graph &&
           mu_op_in_bytes(task->op) <= mu_ipc_buffered_bytes;
}

bool mu_ipc_may_buffer(const mu_task *task) {
    return mu_ipc_is_small_send(task) && mu_team_has_free_slot(mu_team_of(task->lane));
}

muster_status mu_ipc_buffer_send(mu_task *task, mu_stream *stream) {
    mu_team *team = mu_team_of(task->lane);
    mu_member_area *area = mu_team_area(team, MU_SENDER);
    mu_staging *ring = &team->staging[MU_FOR_SMALL_SENDS];
    const mu_op *send = task->op;
    if (!ring->data)
        MU_TRY(
            mu_export_staging(team->ipc->exporter, ring, MU_IPC_SLOTS * SLOT_BYTES, &area->ring));
    uint64_t number = ++team->buffered;
    int slot = slot_of(number);
    MU_TRY(mu_signal_await(team, stream, mu_team_others(team), MU_SLOT_COUNTER(slot),
                           promised_by(team, MU_SENDER, slot)));
    MU_TRY(mu_cuda_copy(team->ipc->cuda, ring->data + slot * SLOT_BYTES, send->in,
                        mu_op_in_bytes(send), stream));
    area->tags[slot] = send->signature.tag;
    task->use.ipc.taken_counter = MU_SLOT_COUNTER(slot);
    task->use.ipc.taken_value = number;
    return mu_signal(team, stream, MU_SLOT_COUNTER(slot), number);
}

/* ---- Receiving ---- */

/* The number of the oldest buffered send with the tag that is yet to be taken; else 0. */
static uint64_t find_send(const mu_team *team, int32_t tag) {
    uint64_t oldest = 0;
    for (int slot = 0; slot < MU_IPC_SLOTS; slot++) {
        uint64_t number = promised_by(team, MU_SENDER, slot);
        if (number != promised_by(team, MU_RECEIVER, slot) && (!oldest || number < oldest) &&
            mu_team_area(team, MU_SENDER)->tags[slot] == tag)
            oldest = number;
    }
    return oldest;
}

static bool has_sender_chosen(const void *arg) {
    const mu_task *task = arg;
    const mu_team *team = mu_team_of(task->lane);
    return mu_team_area(team, MU_SENDER)->offered > team->exchanges ||
           find_send(team, task->op->signature.tag);
}

/* The ring is searched again once the sender has chosen. An offer may be for a later send, and
 * during the first search an older slot may have filled behind it. */
muster_status mu_ipc_find_buffered(const mu_task *task, uint64_t *number) {
    *number = 0;
    if (task->lane->kind != MU_LANE_RECV || mu_op_out_bytes(task->op) > mu_ipc_buffered_bytes)
        return MUSTER_OK;
    MU_TRY(mu_gpu_await_host(task->lane->gpu, has_sender_chosen, task, MU_NEVER));
    *number = find_send(mu_team_of(task->lane), task->op->signature.tag);
    return MUSTER_OK;
}

muster_status mu_ipc_take_buffered(const mu_task *task, uint64_t number, mu_stream *stream) {
    mu_team *team = mu_team_of(task->lane);
    int slot = slot_of(number);
    const char *ring = NULL;
    if (task->use.graph)
        return mu_team_refuse_capture(team, MU_RECEIVER, MU_SENDER);
    MU_TRY(mu_import(team->ipc->importer, team->ranks[MU_SENDER],
                     &mu_team_area(team, MU_SENDER)->ring, &ring));
    MU_TRY(mu_signal_await(team, stream, mu_team_others(team), MU_SLOT_COUNTER(slot), number));
    MU_TRY(mu_team_await_health(team));
    MU_TRY(mu_cuda_copy(team->ipc->cuda, task->op->out, ring + slot * SLOT_BYTES,
                        mu_op_out_bytes(task->op), stream));
    return mu_signal(team, stream, MU_SLOT_COUNTER(slot), number);
}
