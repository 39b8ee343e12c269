#include "sim/world.h"

#include "base/hash.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

sim_world world;
bool sim_traces;

typedef struct event {
    int64_t when;
    uint64_t order;
    sim_handler *handler;
    void *arg;
} event;

uint64_t sim_below(uint64_t bound) {
    uint64_t mixed = world.random += UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ (mixed >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ (mixed >> 27)) * UINT64_C(0x94d049bb133111eb);
    return (mixed ^ (mixed >> 31)) % bound;
}

int64_t sim_between(int64_t lowest, int64_t highest) {
    int doublings = 63 - __builtin_clzll(highest / lowest);
    int64_t base = lowest << sim_below(doublings + 1);
    return base + (int64_t)sim_below(MU_MIN(base, highest - base) + 1);
}

void *sim_allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory)
        abort();
    return memory;
}

void sim_trace(const char *format, ...) {
    if (!sim_traces)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%11.6f ", (double)world.now / MU_SECOND);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void sim_report(sim_breach breach, const char *format, ...) {
    if (world.result.breach)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(world.result.text, sizeof world.result.text, format, arguments);
    va_end(arguments);
    world.result.breach = breach;
}

/* ---- Events, in a binary heap ---- */

static bool is_earlier(const event *a, const event *b) {
    return a->when != b->when ? a->when < b->when : a->order < b->order;
}

void sim_at(int64_t when, sim_handler *handler, void *arg) {
    event added = {MU_MAX(when, world.now), world.event_count++, handler, arg};
    size_t at = world.events.length / sizeof added;
    if (!mu_buffer_reserve(&world.events, sizeof added))
        abort();
    event *heap = (event *)(void *)world.events.data;
    world.events.length += sizeof added;
    for (; at > 0 && is_earlier(&added, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = added;
}

bool sim_next_event(void) {
    event *heap = (event *)(void *)world.events.data;
    if (world.events.length == 0 || world.result.breach)
        return false;
    world.events.length -= sizeof *heap;
    size_t count = world.events.length / sizeof *heap;
    event next = heap[0];
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && is_earlier(&heap[child + 1], &heap[child]);
        if (!is_earlier(&heap[child], &heap[count]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = heap[count];
    world.now = next.when;
    world.result.fingerprint = mu_hash_word(world.result.fingerprint, next.when);
    next.handler(next.arg);
    return true;
}

/* ---- Processes ---- */

static sim_member *member_at(mu_list *item) {
    return MU_CONTAINER(item, sim_member, in_process);
}

bool sim_enter(sim_process *process) {
    if (process->has_ended || process->frozen)
        return false;
    mu_run_clock_advance(&process->node.clock, world.now);
    return true;
}

static void on_timer(void *arg) {
    sim_process *process = arg;
    if (process->timer_ns != world.now)
        return;
    process->timer_ns = 0;
    if (sim_enter(process))
        sim_leave(process);
}

void sim_wake_at(sim_process *process, int64_t own_time) {
    int64_t when = MU_MAX(own_time + process->node.clock.paused_ns, world.now + 1);
    if (process->timer_ns > world.now && process->timer_ns <= when)
        return;
    process->node.clock.planned_ns = process->timer_ns = when;
    sim_at(when, on_timer, process);
}

void sim_kill(sim_process *process) {
    if (process->has_ended)
        return;
    process->has_ended = true;
    for (int i = 0; i < process->actor_count; i++) {
        world.running -= process->actors[i].state != SIM_ENDED;
        process->actors[i].state = SIM_ENDED;
        process->actors[i].member = process->actors[i].sibling = NULL;
    }
    MU_LIST_EACH(item, &process->members) {
        sim_member_free(member_at(item));
    }
    mu_node_free(&process->node);
    sim_network_end(process);
}

void sim_leave(sim_process *process) {
    int64_t due = 0;
    bool is_done = true;
    for (bool again = true; again && !world.result.breach;) {
        due = mu_node_step(&process->node);
        again = false;
        MU_LIST_EACH(item, &process->members) {
            again |= sim_member_serve(member_at(item));
        }
        for (int i = 0; i < process->actor_count && !again; i++)
            again = sim_program_advance(&process->actors[i]);
    }
    for (int i = 0; i < process->actor_count; i++)
        is_done &= process->actors[i].state == SIM_ENDED;
    if (is_done && mu_list_empty(&process->members))
        sim_kill(process);
    else
        sim_wake_at(process, due - process->node.clock.paused_ns);
}

static void create_process(sim_process *process, int index, int actor_count) {
    *process = (sim_process){.index = index,
                             .node = {.process = 1000 + index, .pid = 1000 + index},
                             .actors = &world.actors[world.actor_count],
                             .actor_count = actor_count};
    process->node.network = sim_network_of(process);
    mu_list_init(&process->sockets);
    mu_list_init(&process->members);
    mu_node_init(&process->node);
    for (int i = 0; i < actor_count; i++)
        process->actors[i] = (sim_actor){.index = world.actor_count++, .process = process};
}

void sim_create(int processes, int doubled, int joiners) {
    world.now = MU_SECOND;
    world.process_count = processes + joiners;
    world.processes = sim_allocate(world.process_count, sizeof *world.processes);
    world.actors = sim_allocate(world.process_count + 1, sizeof *world.actors);
    world.ranks = sim_allocate(world.process_count + 2, sizeof *world.ranks);
    mu_list_init(&world.connections);
    for (int index = 0; index < world.process_count; index++)
        create_process(&world.processes[index], index, index == doubled ? 2 : 1);
    world.first_size = world.actor_count - joiners;
    world.running = world.actor_count;
    for (int index = 0; index < world.actor_count; index++) {
        world.actors[index].is_joiner = index >= world.first_size;
        sim_program_start(&world.actors[index]);
    }
}

void sim_destroy(void) {
    for (int index = 0; index < world.process_count; index++)
        sim_kill(&world.processes[index]);
    for (int index = 0; index < world.actor_count; index++)
        free(world.actors[index].choices);
    for (sim_group *group; (group = world.groups); free(group)) {
        world.groups = group->next;
        free(group->peers);
    }
    sim_network_free();
    mu_buffer_free(&world.events);
    free(world.processes);
    free(world.actors);
    free(world.ranks);
}
