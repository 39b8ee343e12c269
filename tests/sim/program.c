/* What each rank's program does, with the part that src/group/ plays in it: open, follow the job's
 * script, shrink whenever a call fails, and work on until the faults are over. */
#include "sim/world.h"

#include <stdio.h>
#include <stdlib.h>

/* What the manual allows a call beyond its deadline. */
#define OVERRUN (MU_SECOND + world.actor_count * 10 * MU_MS)
/* And a group whose ranks have not met. */
#define OVERRUN_OF_OPEN (3 * MU_SECOND)
#define STRAGGLING_TIMEOUT (2 * MU_SECOND)

static int64_t now_of(const sim_actor *actor) {
    return actor->process->node.clock.now;
}

static bool enter(sim_actor *actor, sim_state state) {
    static const char *const names[] = {"starts", "gathers", "forms",   "thinks",  "works",
                                        "admits", "changes", "informs", "shrinks", "applies",
                                        "joins",  "lingers", "ends"};
    const sim_member *member = actor->member;
    sim_trace("actor %d (process %d) %s, as rank %d of %d, step %d", actor->index,
              actor->process->index, names[state], member ? member->control.rank : -1,
              member ? member->control.size : 0, actor->step);
    actor->state = state;
    sim_faults_note_progress();
    return true;
}

static bool enter_for(sim_actor *actor, sim_state state, int64_t span_ns) {
    actor->wake_ns = now_of(actor) + span_ns;
    actor->call_ends_ns = MU_NEVER;
    return enter(actor, state);
}

static bool is_time(sim_actor *actor) {
    if (now_of(actor) < actor->wake_ns)
        sim_wake_at(actor->process, actor->wake_ns);
    return now_of(actor) >= actor->wake_ns;
}

static void post(sim_actor *actor, mu_signature signature, int64_t timeout_ns) {
    actor->call_ends_ns = now_of(actor) + timeout_ns;
    sim_member_post(actor->member, signature, timeout_ns);
}

/* ---- Endpoints ---- */

static mu_peer_info first_info(const sim_actor *actor, uint64_t endpoint) {
    mu_peer_info info = {.address = sim_address_of(actor->process->index),
                         .pid = actor->process->node.pid,
                         .machine = actor->index,
                         .process = actor->process->node.process,
                         .endpoint = endpoint};
    snprintf(info.host, sizeof info.host, "h%d", actor->process->index);
    return info;
}

static void open_endpoint(sim_actor *actor, mu_peer_info info) {
    actor->child = info;
    mu_node_open_endpoint(&actor->process->node, info.endpoint, world.liveness_ns);
}

static void open_child(sim_actor *actor, mu_child_kind kind, uint64_t number) {
    mu_peer_info info = actor->member->group->peers[actor->member->control.rank];
    info.endpoint = mu_child_endpoint(info.endpoint, kind, number);
    actor->child_number = number;
    open_endpoint(actor, info);
}

static void close_endpoint(sim_actor *actor) {
    if (actor->child.pid != 0)
        mu_node_close_endpoint(&actor->process->node, actor->child.endpoint, NULL);
    actor->child.pid = 0;
}

static bool end(sim_actor *actor) {
    close_endpoint(actor);
    sim_member_close(actor->member);
    sim_member_close(actor->sibling);
    actor->member = actor->sibling = NULL;
    world.running--;
    return enter_for(actor, SIM_ENDED, 0);
}

/* ---- Forming ---- */

void sim_program_start(sim_actor *actor) {
    if (!world.groups) {
        world.groups = sim_allocate(1, sizeof *world.groups);
        world.groups->size = world.first_size;
        world.groups->peers = sim_allocate(world.first_size, sizeof(mu_peer_info));
    }
    open_endpoint(actor, first_info(actor, 1 + sim_below(UINT64_MAX)));
    if (!actor->is_joiner)
        world.groups->peers[actor->index] = actor->child;
    actor->state = actor->is_joiner ? SIM_APPLYING : SIM_STARTING;
    actor->call_ends_ns = MU_NEVER;
    actor->wake_ns = world.now + (world.is_measuring ? 0 : sim_between(MU_US, 10 * MU_MS));
    sim_wake_at(actor->process, actor->wake_ns);
}

/* All ranks share one list of infos, so the all-gathers carry nothing. */
static void all_gather(sim_member *member, uint64_t key) {
    member->collective =
        (mu_collective){.count = member->control.size, .key = key, .deadline = MU_NEVER};
    mu_mailbox_start(&member->control, &member->collective);
}

static bool start(sim_actor *actor) {
    int ranks[MU_MOST_NEIGHBOURS];
    sim_group *first = world.groups;
    while (first->parent)
        first = first->next;
    sim_member *member = actor->member = sim_member_open(actor, first);
    post(actor, (mu_signature){.kind = MU_OPEN}, world.timeout_ns);
    actor->call_ends_ns += OVERRUN_OF_OPEN;
    for (int i = mu_control_neighbours(&member->control, ranks); i-- > 0;)
        mu_links_open(&member->control, ranks[i]);
    all_gather(member, MU_KEY_PEERS);
    return enter(actor, SIM_GATHERING);
}

static sim_member *create_child(sim_actor *actor, sim_group *group) {
    sim_member *child = sim_member_open(actor, group);
    mu_control_meet(&child->control);
    if (actor->member)
        mu_members_inherit(&child->control, &actor->member->control);
    return child;
}

static bool form(sim_actor *actor) {
    actor->steps_taken = actor->member->group->step_count;
    post(actor, (mu_signature){.kind = MU_OPEN}, world.timeout_ns);
    all_gather(actor->member, MU_KEY_FORMED);
    return enter(actor, SIM_FORMING);
}

static bool move_to(sim_actor *actor, sim_group *group) {
    sim_member *child = create_child(actor, group);
    sim_member_close(actor->member);
    actor->member = child;
    return form(actor);
}

/* ---- Recovering ---- */

static bool shrink(sim_actor *actor) {
    mu_control *control = &actor->member->control;
    if (control->met)
        open_child(actor, MU_CHILD_OF_SHRINK, control->shrink.agreement.round);
    else
        actor->process->is_excused |= world.has_harm;
    actor->call_ends_ns = now_of(actor) + world.timeout_ns;
    mu_shrink_start(control, control->met, actor->call_ends_ns);
    return enter(actor, SIM_SHRINKING);
}

static bool recover(sim_actor *actor) {
    sim_member *member = actor->member;
    if (member->control.change.state != MU_CHANGE_IDLE)
        mu_change_finish(&member->control);
    close_endpoint(actor);
    member->has_pending = false;
    member->has_told = true;
    if (world.informs)
        mu_informed_raise(&member->control, MU_FULLY_INFORMED);
    return enter_for(actor, SIM_INFORMING, world.informs ? world.liveness_ns : 0);
}

static bool await_informed(sim_actor *actor) {
    if (world.is_measuring)
        return is_time(actor) && actor->wake_ns == 0 && shrink(actor);
    if (world.informs && mu_informed_least(&actor->member->control) == MU_FULLY_INFORMED) {
        sim_check_release(actor->member);
        return shrink(actor);
    }
    return is_time(actor) && shrink(actor);
}

static bool finish_shrink(sim_actor *actor) {
    sim_member *member = actor->member;
    char reason[MU_VERDICT_CAPACITY];
    mu_text text = MU_TEXT(reason);
    int min_size = world.needs_majority ? member->control.size / 2 + 1 : 1;
    int count = 0;
    muster_status status = mu_shrink_finish(&member->control, min_size, world.ranks, &count, &text);
    if (status != MUSTER_OK) {
        sim_trace("actor %d gives up: %s", actor->index, reason);
        sim_check_giving_up(member, min_size, reason);
        return end(actor);
    }
    world.result.shrinks++;
    return move_to(actor, sim_group_for(member, MU_CHILD_OF_SHRINK, actor->child_number, 0,
                                        world.ranks, count, NULL));
}

/* ---- The script ---- */

static sim_step next_step(const sim_actor *actor) {
    return actor->steps_taken < world.script_length ? world.script[actor->steps_taken] : SIM_WORK;
}

static bool think(sim_actor *actor) {
    sim_member *member = actor->member;
    int64_t span = sim_between(10 * MU_US, MU_MS);
    member->has_pending = false;
    if (actor->steps_taken > world.script_length)
        span += world.is_measuring ? MU_NEVER / 2 : world.liveness_ns / 3;
    if (next_step(actor) == SIM_STRAGGLE && member->control.rank == member->control.size / 2)
        span = 2 * STRAGGLING_TIMEOUT;
    return enter_for(actor, SIM_THINKING, span);
}

static bool take_step(sim_actor *actor) {
    sim_member *member = actor->member;
    mu_control *control = &member->control;
    bool is_odd_one = control->rank == control->size / 2;
    mu_signature signature = {.kind = MU_ALL_REDUCE, .count = 1};
    actor->step = next_step(actor);
    actor->steps_taken++;
    member->group->steps_taken = MU_MAX(member->group->steps_taken, actor->steps_taken);
    member->group->is_upset |= actor->step >= SIM_ABORT;
    if (actor->step == SIM_ABORT && is_odd_one) {
        mu_control_fail(control, &(mu_verdict){.status = MUSTER_ERR_ABORTED, .text = "aborted"});
        return recover(actor);
    }
    if (actor->step == SIM_GROW)
        open_child(actor, MU_CHILD_OF_CHANGE, mu_change_call(control));
    if (actor->step >= SIM_SPLIT_AND_MOVE && actor->step <= SIM_GROW)
        signature.kind = actor->step == SIM_GROW ? MU_GROW : MU_SPLIT;
    signature.count += actor->step == SIM_MISMATCH && is_odd_one;
    post(actor, signature,
         actor->step == SIM_STRAGGLE       ? STRAGGLING_TIMEOUT
         : signature.kind == MU_ALL_REDUCE ? world.work_timeout_ns
                                           : world.timeout_ns);
    return enter(actor, SIM_WORKING);
}

/* ---- Split and grow ---- */

static sim_group *grown_group(const sim_member *member, const mu_peer_info *joiners, int count) {
    int size = member->control.size;
    for (int rank = 0; rank < size + count; rank++)
        world.ranks[rank] = rank < size ? rank : -1;
    return sim_group_for(member, MU_CHILD_OF_CHANGE, member->actor->child_number, 0, world.ranks,
                         size + count, count ? joiners : NULL);
}

static void tell_joiner(void *process) {
    if (sim_enter(process))
        sim_leave(process);
}

/* Rank 0 takes the first joiners that wait, which may be none. */
static bool admit(sim_actor *actor) {
    mu_control *control = &actor->member->control;
    mu_peer_info infos[SIM_MOST_JOINERS_PER_GROW];
    int count = 0;
    for (int i = world.first_size; i < world.actor_count && count < world.joiners_per_grow; i++) {
        if (world.actors[i].state == SIM_APPLYING && !world.actors[i].welcome)
            infos[count++] = world.actors[i].child;
    }
    for (int i = 0; i < count; i++) {
        sim_actor *joiner = &world.actors[infos[i].machine];
        joiner->process->is_excused |= actor->process->is_excused && !world.needs_majority;
        joiner->welcome = grown_group(actor->member, infos, count);
        sim_at(world.now + sim_between(50 * MU_US, 2 * MU_MS), tell_joiner, joiner->process);
    }
    mu_change_grow(control, actor->call_ends_ns);
    mu_change_name_joiners(control, infos, count);
    return enter(actor, SIM_CHANGING);
}

static bool begin_change(sim_actor *actor) {
    mu_control *control = &actor->member->control;
    if (actor->step == SIM_GROW && control->rank == 0) {
        actor->wake_ns = now_of(actor) + sim_between(100 * MU_US, world.liveness_ns / 2);
        return enter(actor, SIM_ADMITTING);
    }
    if (actor->step == SIM_GROW) {
        mu_change_grow(control, actor->call_ends_ns);
        return enter(actor, SIM_CHANGING);
    }
    if (!actor->choices)
        actor->choices = sim_allocate(world.actor_count, sizeof *actor->choices);
    actor->choice = (mu_split_choice){.color = actor->step == SIM_SPLIT_AND_STAY && sim_below(2),
                                      .key = (int32_t)sim_below(3)};
    open_child(actor, MU_CHILD_OF_CHANGE, mu_change_call(control));
    mu_change_split(control, &actor->choice, actor->choices, actor->call_ends_ns);
    return enter(actor, SIM_CHANGING);
}

static bool finish_change(sim_actor *actor) {
    sim_member *member = actor->member;
    mu_control *control = &member->control;
    const mu_buffer *joiners = &control->change.joiners;
    world.result.votes += control->change.voted_on != 0;
    if (!mu_change_finish(control))
        return recover(actor);
    if (actor->step == SIM_GROW) {
        world.result.grows++;
        return move_to(actor, grown_group(member, (void *)joiners->data,
                                          (int)(joiners->length / sizeof(mu_peer_info))));
    }
    int color = actor->choice.color;
    int count = mu_split_members(actor->choices, control->size, color, world.ranks);
    sim_group *group = sim_group_for(member, MU_CHILD_OF_CHANGE, actor->child_number, color,
                                     world.ranks, count, NULL);
    world.result.splits++;
    if (actor->step == SIM_SPLIT_AND_MOVE)
        return move_to(actor, group);
    sim_member_close(actor->sibling);
    actor->sibling = create_child(actor, group);
    return think(actor);
}

static bool seek_admission(sim_actor *actor) {
    actor->member = create_child(actor, actor->welcome);
    actor->call_ends_ns = now_of(actor) + world.timeout_ns;
    mu_change_await_admission(&actor->member->control,
                              actor->welcome->size - actor->welcome->joiners, actor->call_ends_ns);
    return enter(actor, SIM_JOINING);
}

static bool finish_joining(sim_actor *actor) {
    actor->welcome = NULL;
    if (mu_change_finish(&actor->member->control))
        return form(actor);
    sim_member_close(actor->member);
    actor->member = NULL;
    open_endpoint(actor, first_info(actor, 1 + sim_below(UINT64_MAX)));
    return enter_for(actor, SIM_APPLYING, 0);
}

/* ---- The states ---- */

static bool finish_all_gather(sim_actor *actor) {
    sim_member *member = actor->member;
    if (member->collective.state != MU_COLLECTIVE_DONE)
        return recover(actor);
    if (actor->state == SIM_FORMING) {
        member->formed = true;
        return think(actor);
    }
    mu_control_meet(&member->control);
    all_gather(member, MU_KEY_FORMED);
    return enter(actor, SIM_FORMING);
}

static bool finish_work(sim_actor *actor) {
    sim_member *member = actor->member;
    if (member->pending.call.signature.kind != MU_ALL_REDUCE)
        return begin_change(actor);
    if (member->group->last != member->collectives)
        return think(actor);
    actor->finished_in = member->group;
    sim_check_finish(actor);
    member->has_pending = false;
    return enter_for(actor, SIM_LINGERING, sim_between(MU_US, 10 * MU_MS));
}

static bool advance_member(sim_actor *actor, const sim_member *member) {
    const mu_control *control = &member->control;
    switch (actor->state) {
    case SIM_GATHERING:
    case SIM_FORMING:
        return member->collective.state != MU_COLLECTIVE_RUNNING && finish_all_gather(actor);
    case SIM_THINKING:
        return (is_time(actor) || world.is_measuring) &&
               (control->failed ? recover(actor) : is_time(actor) && take_step(actor));
    case SIM_WORKING:
        return control->failed ? recover(actor)
                               : member->arrived == member->collectives && finish_work(actor);
    case SIM_ADMITTING:
        return control->failed ? recover(actor) : is_time(actor) && admit(actor);
    case SIM_CHANGING:
        return mu_change_is_over(&control->change) && finish_change(actor);
    case SIM_JOINING:
        return mu_change_is_over(&control->change) && finish_joining(actor);
    case SIM_LINGERING:
        return is_time(actor) && end(actor);
    case SIM_INFORMING:
        return await_informed(actor);
    default:
        return control->shrink.state != MU_SHRINK_RUNNING && finish_shrink(actor);
    }
}

bool sim_program_advance(sim_actor *actor) {
    if (now_of(actor) > actor->call_ends_ns + OVERRUN)
        sim_report(SIM_MISSED_DEADLINE, "actor %d is still in a call after its deadline",
                   actor->index);
    if (actor->member)
        return advance_member(actor, actor->member);
    if (actor->state == SIM_STARTING)
        return is_time(actor) && start(actor);
    return actor->state == SIM_APPLYING && actor->welcome && seek_admission(actor);
}
