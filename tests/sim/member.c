#include "sim/world.h"

#include "base/hash.h"

#include <stdlib.h>

#define PARTING_TIME (200 * MU_MS)
#define DATA_RETRY (200 * MU_MS)

sim_actor *sim_actor_at(const sim_group *group, int rank) {
    return &world.actors[group->peers[rank].machine];
}

sim_group *sim_group_for(const sim_member *parent, mu_child_kind kind, uint64_t number, int color,
                         const int *parent_ranks, int size, const mu_peer_info *joiners) {
    uint64_t origin = number * 16 + kind * 4 + color;
    uint64_t digest =
        mu_hash_bytes(joiners ? joiners->endpoint : 0, parent_ranks, size * sizeof *parent_ranks);
    for (sim_group *known = world.groups; known; known = known->next) {
        if (known->parent == parent->group && known->origin == origin && known->digest == digest)
            return known;
    }
    sim_group *group = sim_allocate(1, sizeof *group);
    *group =
        (sim_group){.next = world.groups,
                    .parent = parent->group,
                    .origin = origin,
                    .digest = digest,
                    .size = size,
                    .peers = sim_allocate(size, sizeof *group->peers),
                    .step_count = MU_MAX(parent->group->step_count, parent->group->steps_taken)};
    for (int rank = 0; rank < size; rank++) {
        mu_peer_info *info = &group->peers[rank];
        if (parent_ranks[rank] >= 0) {
            *info = parent->group->peers[parent_ranks[rank]];
            info->endpoint = mu_child_endpoint(info->endpoint, kind, number);
        } else if (joiners) {
            *info = joiners[group->joiners++];
        }
    }
    for (const sim_group *known = world.groups; known; known = known->next) {
        if (known->parent == parent->group && known->origin == origin)
            sim_check_fork(known, group);
    }
    return world.groups = group;
}

sim_member *sim_member_open(sim_actor *actor, sim_group *group) {
    sim_member *member = sim_allocate(1, sizeof *member);
    int rank = MU_MIN(actor->index, group->size - 1);
    while (sim_actor_at(group, rank) != actor)
        rank = (rank + group->size - 1) % group->size;
    member->group = group;
    member->actor = actor;
    member->control = (mu_control){.node = &actor->process->node,
                                   .rank = rank,
                                   .size = group->size,
                                   .liveness_ns = world.liveness_ns,
                                   .peers = group->peers};
    mu_list_append(&actor->process->members, &member->in_process);
    mu_control_init(&member->control);
    mu_control_attach(&member->control);
    actor->child.pid = 0;
    return member;
}

void sim_member_close(sim_member *member) {
    if (!member)
        return;
    member->has_pending = false;
    member->closes_ns = mu_control_now(&member->control) + PARTING_TIME;
    mu_control_close(&member->control, member->collectives);
}

void sim_member_free(sim_member *member) {
    mu_control_free(&member->control);
    mu_list_remove(&member->in_process);
    free(member);
}

/* ---- The data path: a collective's data arrives once all have posted it and no cut is in the way.
 * A rank that then stops may keep it from some of the others. ---- */

static bool is_data_blocked(const sim_member *member) {
    int own = member->actor->process->index;
    for (int rank = 0; rank < member->group->size && world.fault_count > 0; rank++) {
        const sim_process *sender = sim_actor_at(member->group, rank)->process;
        bool has_stopped = sender->frozen || (sender->has_ended && sender->is_excused);
        if (sim_is_cut(sender->index, own) || sim_is_cut(own, sender->index) ||
            (has_stopped && (rank + own) % 2 == 0))
            return true;
    }
    return false;
}

static void receive_data(void *arg) {
    sim_actor *actor = arg;
    sim_member *member = actor->member;
    if (!member || member->control.failed || member->arrived == member->collectives ||
        (member->group->sequence == member->collectives &&
         member->group->posted < member->group->size))
        return;
    if (is_data_blocked(member)) {
        sim_at(world.now + DATA_RETRY, receive_data, actor);
        return;
    }
    member->arrived = member->collectives;
    member->pending.call.checked = true;
    if (sim_enter(actor->process))
        sim_leave(actor->process);
}

static void post_collective(sim_member *member) {
    sim_group *group = member->group;
    member->pending.call.sequence = ++member->collectives;
    group->posted = group->sequence == member->collectives ? group->posted + 1 : 1;
    group->sequence = member->collectives;
    if (group->posted < group->size)
        return;
    if (member->actor->step == SIM_MISMATCH && group->size > 1) {
        mu_watchdog_report_mismatch(&member->control, &member->pending);
        return;
    }
    if (member->actor->steps_taken > world.script_length && sim_faults_are_over())
        group->last = group->sequence;
    for (int rank = 0; rank < group->size; rank++) {
        sim_actor *actor = sim_actor_at(group, rank);
        sim_at(world.now + sim_latency(member->actor->process->index, actor->process->index),
               receive_data, actor);
    }
}

void sim_member_post(sim_member *member, mu_signature signature, int64_t timeout_ns) {
    member->has_pending = true;
    member->pending = (mu_pending){.call = {.signature = signature, .exists = true, .blocks = true},
                                   .record = member->pending.record + 1,
                                   .posted_ns = world.now,
                                   .timeout_ns = timeout_ns};
    member->control.news |= MU_NEWS_REVIEW_DUE;
    if (mu_kinds[signature.kind].collective)
        post_collective(member);
}

/* ---- The ledger ---- */

static bool next_pending(void *self, void **cursor, mu_pending *pending) {
    sim_member *member = self;
    if (*cursor || !member->has_pending || member->control.failed)
        return false;
    *cursor = member;
    *pending = member->pending;
    return true;
}

static void recall(void *self, uint64_t sequence, mu_call *last, mu_call *asked) {
    const sim_member *member = self;
    if (member->has_pending)
        return;
    *last = member->pending.call;
    if (last->sequence == sequence)
        *asked = *last;
}

static void review(sim_member *member) {
    mu_verdict verdict;
    mu_calls calls = {.self = member,
                      .next = next_pending,
                      .recall = recall,
                      .collectives_posted = member->collectives,
                      .last_record = member->pending.record,
                      .timeout_ns = world.timeout_ns,
                      .label = "",
                      .set_up = member->control.met,
                      .formed = member->formed};
    if (mu_watchdog_review(&member->control, &calls, &verdict) != MU_FOUND_FAILURE)
        return;
    sim_check_verdict(member, &verdict);
    mu_control_fail(&member->control, &verdict);
}

bool sim_member_serve(sim_member *member) {
    mu_control *control = &member->control;
    unsigned news = control->news;
    control->news = 0;
    if (news)
        sim_check_member(member);
    if (news & MU_NEWS_REVIEW_DUE)
        review(member);
    if (!member->closes_ns)
        return news & MU_NEWS_REVIEW_DUE;
    if (!mu_links_are_drained(control) && mu_control_now(control) < member->closes_ns) {
        sim_wake_at(member->actor->process, member->closes_ns);
        return news & MU_NEWS_REVIEW_DUE;
    }
    sim_member_free(member);
    return true;
}
