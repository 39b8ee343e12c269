/* TCP, as far as the control plane can tell: bytes in order and in any pieces, retransmission with
 * back-off across a cut, a kernel that goes on for a frozen or dead process, refusals and resets.
 */
#include "sim/world.h"

#include <stdlib.h>

#define FIRST_RETRY (200 * MU_MS)
#define FIRST_SYN_RETRY MU_SECOND
#define COST_OF_A_WRITE (5 * MU_US)
/* So many segments go out though no acknowledgement comes back. */
enum { WINDOW = 10 };

typedef struct tcp tcp;

typedef struct tcp_end {
    tcp *connection;
    sim_process *process;
    mu_list in_process;
    mu_connection *user; /* NULL until it is accepted, and once it is closed */
    bool is_closed, is_reset, sees_end, is_refused, is_sending;
    mu_buffer unsent, unread;
    size_t in_flight;
    int unacknowledged;
    int64_t retry_ns;
} tcp_end;

struct tcp {
    mu_list in_world;
    tcp_end ends[2]; /* the first has dialled */
    bool is_established;
};

static mu_buffer handles; /* tcp_end pointers */

static tcp_end *end_of(const mu_connection *connection) {
    return ((tcp_end **)(void *)handles.data)[connection->handle];
}

static int add_handle(tcp_end *end) {
    mu_buffer_append(&handles, (const void *)&end, sizeof(tcp_end *));
    return (int)(handles.length / sizeof(tcp_end *)) - 1;
}

static tcp_end *other(tcp_end *end) {
    return &end->connection->ends[end == end->connection->ends];
}

static int64_t latency_from(tcp_end *end) {
    return sim_latency(end->process->index, other(end)->process->index);
}

static bool is_cut_from(tcp_end *end) {
    return sim_is_cut(end->process->index, other(end)->process->index);
}

mu_address sim_address_of(int process) {
    return (mu_address){.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = (uint32_t)process}};
}

/* ---- Reading ---- */

static void read_from(tcp_end *end) {
    mu_node *node = &end->process->node;
    if (end->is_closed || !sim_enter(end->process))
        return;
    if (!end->user)
        end->user = mu_connection_accepted(node, add_handle(end));
    mu_buffer unread = end->unread;
    end->unread = (mu_buffer){0};
    size_t first = unread.length > 0 && sim_below(8) == 0 ? sim_below(unread.length) : 0;
    if (first > 0)
        mu_connection_received(node, end->user, unread.data, first);
    if (end->user && unread.length > first)
        mu_connection_received(node, end->user, unread.data + first, unread.length - first);
    mu_buffer_free(&unread);
    if (end->user && end->sees_end)
        mu_connection_ended(node, end->user, end->is_refused ? MU_REFUSED : MU_HUNG_UP);
    sim_leave(end->process);
}

static void read_later(void *end) {
    read_from(end);
}

void sim_network_catch_up(sim_process *process) {
    MU_LIST_EACH(item, &process->sockets) {
        sim_at(world.now + (int64_t)sim_below(200 * MU_US), read_later,
               MU_CONTAINER(item, tcp_end, in_process));
    }
}

static void receive_reset(void *arg) {
    tcp_end *end = arg;
    end->is_reset = end->sees_end = true;
    if (end->connection->is_established || end == end->connection->ends)
        read_from(end);
}

/* ---- Sending ---- */

static void deliver(void *arg);

static void transmit(tcp_end *end, int64_t from_ns) {
    if (end->is_sending || end->is_reset || !end->connection->is_established)
        return;
    end->is_sending = true;
    end->in_flight = end->unsent.length;
    sim_at(from_ns + latency_from(end), deliver, end);
}

static void retry(tcp_end *end, sim_handler *attempt, int64_t first_ns) {
    end->retry_ns = end->retry_ns ? 2 * end->retry_ns : first_ns;
    sim_at(world.now + end->retry_ns, attempt, end);
}

static void deliver(void *arg) {
    tcp_end *end = arg;
    tcp_end *far = other(end);
    end->unacknowledged = is_cut_from(far) ? end->unacknowledged + 1 : 0;
    if (end->is_reset)
        return;
    if (is_cut_from(end) || end->unacknowledged > WINDOW || (far->is_closed && is_cut_from(far))) {
        retry(end, deliver, FIRST_RETRY);
        return;
    }
    end->is_sending = false;
    end->retry_ns = 0;
    if (far->is_closed || far->is_reset) {
        far->is_reset = true; /* and so drops what it has yet to send */
        sim_at(world.now + latency_from(far), receive_reset, end);
        return;
    }
    mu_buffer_append(&far->unread, end->unsent.data, end->in_flight);
    mu_buffer_consume(&end->unsent, end->in_flight);
    if (end->unsent.length > 0)
        transmit(end, world.now);
    else
        mu_buffer_free(&end->unsent);
    far->sees_end = end->is_closed && end->unsent.length == 0;
    read_from(far);
}

static void connect_to(void *arg) {
    tcp_end *end = arg;
    tcp_end *far = other(end);
    if (end->is_closed || end->is_reset)
        return;
    if (is_cut_from(end) || is_cut_from(far)) {
        retry(end, connect_to, FIRST_SYN_RETRY);
    } else if (far->process->has_ended) {
        end->is_refused = true;
        receive_reset(end);
    } else {
        end->connection->is_established = true;
        end->retry_ns = 0;
        mu_list_append(&far->process->sockets, &far->in_process);
        transmit(end, world.now);
    }
}

static bool dial(void *self, mu_connection *user, const mu_address *address) {
    if (sim_planted == SIM_NO_SECOND_CONNECTION && user->peer->current)
        return false;
    tcp *connection = sim_allocate(1, sizeof *connection);
    tcp_end *end = connection->ends;
    end[0] = (tcp_end){.connection = connection, .process = self, .user = user};
    end[1] = (tcp_end){.connection = connection,
                       .process = &world.processes[address->v4.sin_addr.s_addr]};
    mu_list_append(&world.connections, &connection->in_world);
    mu_list_append(&end->process->sockets, &end->in_process);
    user->handle = add_handle(end);
    sim_at(world.now + 2 * latency_from(end), connect_to, end);
    return true;
}

static size_t write_all(void *self, mu_connection *user, const void *data, size_t length) {
    sim_process *process = self;
    tcp_end *end = end_of(user);
    process->busy_ns = MU_MAX(process->busy_ns, world.now) + COST_OF_A_WRITE;
    mu_buffer_append(&end->unsent, data, length);
    transmit(end, process->busy_ns);
    return length;
}

static void close_end(tcp_end *end) {
    end->user = NULL;
    end->is_closed = true;
    mu_list_remove(&end->in_process);
    transmit(end, world.now);
}

static void close_connection(void *self, mu_connection *user) {
    (void)self;
    close_end(end_of(user));
}

mu_network sim_network_of(sim_process *process) {
    return (mu_network){process, dial, write_all, close_connection};
}

void sim_network_reset_some(sim_process *process) {
    MU_LIST_EACH(item, &process->sockets) {
        tcp_end *end = MU_CONTAINER(item, tcp_end, in_process);
        if (sim_below(3) == 0)
            continue;
        end->is_reset = other(end)->is_reset = true;
        sim_at(world.now, receive_reset, end);
        if (sim_below(2) == 0) /* else it finds out when it next sends */
            sim_at(world.now + latency_from(end), receive_reset, other(end));
        else
            other(end)->is_reset = false;
    }
}

void sim_network_end(sim_process *process) {
    MU_LIST_EACH(item, &process->sockets) {
        close_end(MU_CONTAINER(item, tcp_end, in_process));
    }
}

void sim_network_free(void) {
    MU_LIST_EACH(item, &world.connections) {
        tcp *connection = MU_CONTAINER(item, tcp, in_world);
        for (int side = 0; side < 2; side++) {
            mu_buffer_free(&connection->ends[side].unsent);
            mu_buffer_free(&connection->ends[side].unread);
        }
        free(connection);
    }
    mu_buffer_free(&handles);
}
