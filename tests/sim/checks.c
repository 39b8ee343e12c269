/* What must hold in every run. A process is healthy unless faults.c has excused it. */
#include "sim/world.h"

#include <stdio.h>

static sim_process *process_at(const sim_group *group, int rank) {
    return sim_actor_at(group, rank)->process;
}

static bool has_any_outage(void) {
    return world.outage_ns > 0 || world.has_harm;
}

/* A process that is lost for its silence is lost to the other groups too. */
static void check_lost_everywhere(const sim_member *member, int lost) {
    const sim_process *process = process_at(member->group, lost);
    MU_LIST_EACH(item, &member->actor->process->members) {
        const sim_member *other = MU_CONTAINER(item, sim_member, in_process);
        for (int rank = 0; rank < other->group->size && other->group != member->group; rank++) {
            if (process_at(other->group, rank) == process && process != member->actor->process &&
                other->control.members.own == MU_PRESENT &&
                !mu_members_is_gone(&other->control, rank))
                sim_report(SIM_HALF_LOST, "actor %d has lost process %d in only one group",
                           member->actor->index, process->index);
        }
    }
}

static void check_gone(sim_member *member) {
    const mu_map *map = &member->control.members.gone;
    for (size_t i = 0; i < map->count; i++) {
        const mu_gone_member *entry = mu_map_at(map, i);
        const sim_process *blamed = process_at(member->group, entry->gone.rank);
        if (entry->gone.standing != MU_LOST)
            continue;
        if (entry->gone_ns == mu_control_now(&member->control)) {
            sim_trace("actor %d has lost process %d (rank %d of %d), by loss %d",
                      member->actor->index, blamed->index, entry->gone.rank, member->group->size,
                      entry->gone.loss);
            world.result.losses++;
            if (entry->gone.loss == MU_FELL_SILENT)
                check_lost_everywhere(member, entry->gone.rank);
        }
        if (!blamed->is_excused && !member->actor->process->is_excused)
            sim_report(SIM_FALSE_BLAME, "healthy actor %d takes healthy process %d for lost",
                       member->actor->index, blamed->index);
    }
}

void sim_check_member(sim_member *member) {
    const mu_control *control = &member->control;
    world.result.accusations_held += control->links.held_count > 0;
    if (control->failed && !member->has_failed)
        sim_trace("actor %d's group of %d fails: %s", member->actor->index, control->size,
                  control->verdict.text);
    member->has_failed = control->failed;
    check_gone(member);
    if (control->members.own == MU_LOST && !member->actor->process->is_excused)
        sim_report(SIM_FALSE_BLAME, "healthy actor %d is put out: %s", member->actor->index,
                   control->verdict.text);
}

static void check_names(const sim_member *member, const mu_verdict *verdict, const char *deed) {
    char expected[64];
    snprintf(expected, sizeof expected, "rank %d %s", member->group->size / 2, deed);
    if (!strstr(verdict->text, expected))
        sim_report(SIM_FALSE_BLAME, "\"%s\" is not in: %s", expected, verdict->text);
}

/* For a verdict of the watchdog's. */
void sim_check_verdict(const sim_member *member, const mu_verdict *verdict) {
    const sim_actor *actor = member->actor;
    bool may_be_late = world.outage_ns > 0 && world.work_timeout_ns < world.liveness_ns;
    if (!member->group->is_upset && !world.has_harm && !may_be_late)
        sim_report(SIM_FALSE_FAILURE, "actor %d fails its group: %s", actor->index, verdict->text);
    if (!has_any_outage() && actor->step == SIM_STRAGGLE)
        check_names(member, verdict, "is alive but has not entered");
    if (!has_any_outage() && actor->step == SIM_MISMATCH && member->group->size > 2)
        check_names(member, verdict, "passed 2");
    for (int rank = 0; rank < member->group->size && !actor->process->is_victim; rank++) {
        char blame[64];
        const sim_process *process = process_at(member->group, rank);
        snprintf(blame, sizeof blame, "pid %d) is frozen", process->node.pid);
        if (!process->is_victim && !process->is_excused && strstr(verdict->text, blame))
            sim_report(SIM_FALSE_BLAME, "healthy actor %d says: %s", actor->index, verdict->text);
    }
}

static bool may_fork(void) {
    return world.has_long_cut && !world.needs_majority;
}

void sim_check_fork(const sim_group *earlier, const sim_group *later) {
    /* Ranks that wake when all who gave up on them have ended may never have been told. */
    bool has_ended = true;
    for (int rank = 0; rank < earlier->size; rank++)
        has_ended &= process_at(earlier, rank)->has_ended;
    if (!may_fork() && !has_ended)
        sim_report(SIM_MEMBERS_DIFFER, "one call has given groups of %d and of %d ranks",
                   earlier->size, later->size);
}

void sim_check_release(const sim_member *member) {
    const mu_control *control = &member->control;
    if (!control->met || mu_members_is_gone(control, control->rank))
        return;
    for (int rank = 0; rank < control->size; rank++) {
        const sim_member *other = sim_actor_at(member->group, rank)->member;
        if (other && other->group == member->group && !other->has_told &&
            !mu_members_is_gone(control, rank))
            sim_report(SIM_EARLY_RELEASE, "actor %d releases its kernels before rank %d knows",
                       member->actor->index, rank);
    }
}

/* Giving up is right only if too few healthy ranks are left. A joiner that was not admitted, and
 * applies again, was never one of them. */
void sim_check_giving_up(const sim_member *member, int min_size, const char *reason) {
    sim_process *process = member->actor->process;
    int healthy = 0;
    for (int rank = 0; rank < member->group->size; rank++)
        healthy += !process_at(member->group, rank)->is_excused &&
                   !sim_actor_at(member->group, rank)->finished_in &&
                   sim_actor_at(member->group, rank)->state != SIM_APPLYING;
    if (!process->is_excused && healthy >= min_size)
        sim_report(SIM_LEFT_BEHIND, "healthy actor %d cannot go on: %s", member->actor->index,
                   reason);
    process->is_excused = true;
}

static bool descends_from(const sim_group *group, const sim_group *ancestor) {
    while (group && group != ancestor)
        group = group->parent;
    return group;
}

void sim_check_finish(const sim_actor *actor) {
    const sim_group *own = actor->finished_in;
    world.result.finished++;
    for (const sim_actor *other = world.actors; other < world.actors + world.actor_count; other++) {
        const sim_group *theirs = other->finished_in;
        /* A last call may succeed on some ranks, and the rest then shrink and make it again. */
        if (!own || !theirs || descends_from(own, theirs) || descends_from(theirs, own))
            continue;
        /* A joiner cannot tell on which side of a cut it is taken in. */
        bool both_healthy = !actor->process->is_excused && !other->process->is_excused &&
                            !actor->is_joiner && !other->is_joiner;
        if (both_healthy || !may_fork())
            sim_report(SIM_TWO_GROUPS,
                       "actor %d goes on in a group of %d, and actor %d in one of %d", other->index,
                       theirs->size, actor->index, own->size);
    }
}

void sim_check_end(void) {
    for (const sim_actor *actor = world.actors; actor < world.actors + world.actor_count; actor++) {
        if (actor->state != SIM_ENDED && actor->state != SIM_APPLYING && !actor->process->frozen)
            sim_report(SIM_LEFT_BEHIND, "actor %d never ends", actor->index);
    }
}
