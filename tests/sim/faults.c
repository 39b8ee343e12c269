/* The faults of a schedule, and whom they excuse.
 *
 * A freeze or a cut is harmless while all of them together are shorter than the liveness limit,
 * with two heartbeats each for reconnecting. Beyond that their victims may be lost. The victims of
 * a partition are its smaller side. */
#include "sim/world.h"

static const char *const names[SIM_FAULT_KINDS] = {"death",
                                                   "freeze",
                                                   "partition",
                                                   "one-way cut",
                                                   "cut between a pair",
                                                   "lost connections",
                                                   "delay",
                                                   "pause of the job"};

static bool hits(const sim_fault *fault, int process) {
    return fault->victims >> process & 1;
}

static bool is_a_cut(const sim_fault *fault) {
    return fault->kind == SIM_PARTITION || fault->kind == SIM_ONE_WAY ||
           fault->kind == SIM_PAIR_CUT;
}

static bool cuts(const sim_fault *fault, int from, int to) {
    if (fault->kind == SIM_PAIR_CUT)
        return hits(fault, from) && hits(fault, to);
    return is_a_cut(fault) && hits(fault, from) != hits(fault, to) &&
           (fault->kind == SIM_PARTITION || hits(fault, to) == fault->inward);
}

bool sim_is_cut(int from, int to) {
    for (const sim_fault *fault = world.faults; fault < world.faults + world.fault_count; fault++) {
        if (fault->is_active && from != to && cuts(fault, from, to))
            return true;
    }
    return false;
}

int64_t sim_latency(int from, int to) {
    for (const sim_fault *fault = world.faults; fault < world.faults + world.fault_count; fault++) {
        if (fault->is_active && fault->kind == SIM_DELAY && (hits(fault, from) || hits(fault, to)))
            return sim_between(100 * MU_US, 20 * MU_MS);
    }
    if (!world.is_measuring && sim_below(32) == 0)
        return sim_between(100 * MU_US, 5 * MU_MS);
    return 50 * MU_US + (int64_t)sim_below(50 * MU_US);
}

/* ---- Beginning and ending ---- */

static void update_excuses(void) {
    bool has_pause = false;
    if (world.outage_ns < world.liveness_ns * 15 / 16)
        return;
    world.has_harm = true;
    for (const sim_fault *fault = world.faults; fault < world.faults + world.fault_count; fault++) {
        world.has_long_cut |= fault->has_begun && is_a_cut(fault);
        has_pause |= fault->has_begun && fault->kind == SIM_JOB_PAUSE;
    }
    /* A rank that has just been stopped believes any accuser, even one that was cut off. A joiner
     * has not seen what came before it, and may doubt a true accusation. */
    for (sim_process *next = world.processes; next < world.processes + world.process_count; next++)
        next->is_excused |=
            next->is_victim || (world.has_long_cut && (has_pause || next->actors->is_joiner));
}

static void update_quiet(void) {
    world.quiet_ns = world.now + world.liveness_ns / 4;
    for (const sim_fault *fault = world.faults; fault < world.faults + world.fault_count; fault++) {
        if (fault->is_armed || (fault->is_active && fault->duration_ns != MU_NEVER))
            world.quiet_ns = MU_NEVER;
    }
}

static void freeze(void *process) {
    ((sim_process *)process)->frozen++;
}

static void run_again(void *process) {
    if (sim_enter(process))
        sim_leave(process);
}

/* The program and the control thread race. */
static void thaw(void *arg) {
    sim_process *process = arg;
    if (--process->frozen > 0 || process->has_ended)
        return;
    sim_network_catch_up(process);
    sim_at(world.now + (int64_t)sim_below(200 * MU_US), run_again, process);
}

static void end(void *arg) {
    sim_fault *fault = arg;
    sim_trace("END OF %s", names[fault->kind]);
    fault->is_active = false;
    update_quiet();
}

static void strike(const sim_fault *fault, sim_process *process) {
    int64_t stagger = fault->kind == SIM_JOB_PAUSE ? 20 * MU_MS : 1;
    process->is_victim |= is_a_cut(fault) || fault->kind == SIM_FREEZE;
    if (fault->kind == SIM_DEATH) {
        process->is_excused = world.has_harm = true;
        sim_kill(process);
    } else if (fault->kind == SIM_RESET) {
        sim_network_reset_some(process);
    } else if (fault->kind == SIM_FREEZE || fault->kind == SIM_JOB_PAUSE) {
        sim_at(world.now + (int64_t)sim_below(stagger), freeze, process);
        if (fault->duration_ns != MU_NEVER)
            sim_at(world.now + stagger + fault->duration_ns + (int64_t)sim_below(stagger), thaw,
                   process);
    }
}

/* Deaths can have made the side that was drawn the larger one. It may then go on without the rest.
 */
static void strike_outnumbered(const sim_fault *fault) {
    int lead = 0;
    for (const sim_process *next = world.processes; next < world.processes + world.process_count;
         next++) {
        if (!next->has_ended)
            lead += hits(fault, next->index) ? next->actor_count : -next->actor_count;
    }
    for (int index = 0; lead > 0 && index < world.process_count; index++)
        world.processes[index].is_victim = true;
}

static void begin(void *arg) {
    sim_fault *fault = arg;
    sim_trace("FAULT: %s of processes %#x for %.3f s%s", names[fault->kind], fault->victims,
              (double)fault->duration_ns / MU_SECOND, fault->inward ? ", inward" : "");
    fault->is_armed = false;
    fault->has_begun = fault->is_active = true;
    for (int index = 0; index < world.process_count; index++) {
        if (hits(fault, index))
            strike(fault, &world.processes[index]);
    }
    if (fault->kind == SIM_PARTITION || fault->kind == SIM_ONE_WAY)
        strike_outnumbered(fault);
    if (is_a_cut(fault) || fault->kind == SIM_FREEZE)
        world.outage_ns += MU_MIN(fault->duration_ns, world.liveness_ns) + world.liveness_ns / 8;
    if (fault->duration_ns != MU_NEVER)
        sim_at(world.now + fault->duration_ns, end, fault);
    update_excuses();
    update_quiet();
}

void sim_faults_note_progress(void) {
    world.state_changes++;
    for (sim_fault *fault = world.faults; fault < world.faults + world.fault_count; fault++) {
        if (fault->trigger == world.state_changes) {
            fault->is_armed = true;
            world.quiet_ns = MU_NEVER;
            sim_at(world.now + fault->delay_ns, begin, fault);
        }
    }
}

bool sim_faults_are_over(void) {
    if (world.now < world.quiet_ns || world.is_measuring)
        return false;
    for (sim_fault *fault = world.faults; fault < world.faults + world.fault_count; fault++)
        fault->trigger = 0;
    return true;
}

/* ---- Drawing ---- */

static uint32_t draw_victims(int count) {
    uint32_t victims = 0;
    while (__builtin_popcount(victims) < count)
        victims |= 1U << sim_below(world.process_count);
    return victims;
}

/* Most are near the liveness limit, where the ranks can come to differ. */
static int64_t draw_duration(void) {
    int64_t limit = world.liveness_ns;
    switch (sim_below(6)) {
    case 0:
        return MU_NEVER;
    case 1:
        return sim_between(MU_MS, limit);
    case 2:
        return limit / 2 + (int64_t)sim_below(limit * 5 / 16);
    case 3:
        return limit + (int64_t)sim_below(2 * limit);
    default:
        return limit * 3 / 4 + (int64_t)sim_below(limit * 3 / 8);
    }
}

static sim_fault draw_fault(void) {
    int minority = MU_MAX((world.process_count - 1) / 2, 1);
    sim_fault fault = {.kind = sim_below(SIM_FAULT_KINDS), .inward = sim_below(2)};
    fault.victims = draw_victims(sim_below(3) ? 1 : 1 + (int)sim_below(minority));
    fault.duration_ns = draw_duration();
    fault.trigger = 1 + (int64_t)sim_below(world.actor_count * (6 + 4 * world.script_length));
    fault.delay_ns = sim_between(MU_US, sim_below(4) ? MU_MS : 2 * world.liveness_ns);
    if (fault.kind == SIM_PAIR_CUT)
        fault.victims = draw_victims(2);
    if (fault.kind == SIM_DEATH || fault.kind == SIM_RESET)
        fault.duration_ns = 0;
    if (fault.kind == SIM_DELAY)
        fault.duration_ns = MU_MIN(fault.duration_ns, world.liveness_ns);
    if (fault.kind == SIM_JOB_PAUSE) {
        fault.victims = UINT32_MAX;
        fault.duration_ns = sim_between(world.liveness_ns / 4, 2 * world.timeout_ns);
    }
    return fault;
}

void sim_faults_draw(void) {
    world.fault_count = (int)sim_below(SIM_MOST_FAULTS + 1);
    for (int i = 0; i < world.fault_count; i++) {
        world.faults[i] = draw_fault();
        if (i > 0 && sim_below(3) == 0)
            world.faults[i].trigger = world.faults[i - 1].trigger;
    }
}
