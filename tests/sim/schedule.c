/* Whole runs: a random schedule, or the one that is measured. */
#include "sim/world.h"

#include <stdlib.h>

enum { LIMITS_PER_DEADLINE = 12, DEADLINES_PER_RUN = 20 };

static bool is_anybody_running(void) {
    for (const sim_actor *actor = world.actors; actor < world.actors + world.actor_count; actor++) {
        bool waits = actor->state == SIM_APPLYING && !actor->welcome;
        bool is_stopped = actor->process->frozen && world.quiet_ns != MU_NEVER &&
                          actor->process->is_excused && world.now > world.quiet_ns;
        if (actor->state != SIM_ENDED && !waits && !is_stopped)
            return true;
    }
    return false;
}

static void draw_job(void) {
    int processes = sim_below(256) ? 2 + (int)sim_below(6) : 17 + (int)sim_below(4);
    int joiners = 0;
    world.liveness_ns = 4 * MU_SECOND;
    world.timeout_ns = LIMITS_PER_DEADLINE * world.liveness_ns;
    world.work_timeout_ns = sim_below(4) ? world.timeout_ns : world.liveness_ns / 2;
    world.needs_majority = sim_below(2);
    world.informs = sim_below(4) == 0;
    world.script_length = (int)sim_below(SIM_MOST_STEPS);
    for (int i = 0; i < world.script_length; i++) {
        world.script[i] = sim_below(sim_below(2) ? SIM_STEP_KINDS : SIM_GROW + 1);
        joiners += world.script[i] == SIM_GROW && sim_below(8) > 0 ? world.joiners_per_grow : 0;
    }
    sim_create(processes, sim_below(8) ? -1 : (int)sim_below(processes), joiners);
    sim_faults_draw();
    sim_trace("%d ranks and %d joiners; min_size is %s", world.first_size, joiners,
              world.needs_majority ? "a majority" : "1");
}

sim_result sim_run(uint64_t seed) {
    world = (sim_world){.random = seed * UINT64_C(0x2545f4914f6cdd1d)};
    world.joiners_per_grow = seed % 2 ? 1 : 1 + (int)(seed / 2 % SIM_MOST_JOINERS_PER_GROW);
    draw_job();
    while (is_anybody_running() && world.now < DEADLINES_PER_RUN * world.timeout_ns &&
           sim_next_event()) {
    }
    sim_check_end();
    sim_destroy();
    return world.result;
}

/* ---- Measuring ---- */

static void run_until(int64_t when) {
    while (world.now < when && sim_next_event()) {
    }
}

static void resume(sim_actor *actor) {
    actor->wake_ns = 0;
    if (sim_enter(actor->process))
        sim_leave(actor->process);
}

/* Runs until every live rank is in that state. Notes are counted until all are delivered. */
static sim_phase measure(sim_state goal, uint64_t *notes_before) {
    int64_t started = world.now;
    sim_phase phase = {0};
    for (const sim_actor *actor = world.actors; actor < world.actors + world.actor_count; actor++) {
        while (actor->state != goal && !actor->process->is_excused && sim_next_event()) {
        }
    }
    phase.duration_ns = world.now - started;
    run_until(world.now + 100 * MU_MS);
    for (int index = 0; index < world.process_count; index++) {
        uint64_t notes = world.processes[index].node.serial - notes_before[index];
        notes_before[index] += notes;
        phase.mean_notes += (double)notes / world.process_count;
        phase.most_notes = MU_MAX(phase.most_notes, notes);
    }
    return phase;
}

sim_figures sim_measure(int ranks) {
    sim_figures figures;
    uint64_t *notes = sim_allocate(ranks, sizeof *notes);
    world = (sim_world){.liveness_ns = 10 * MU_SECOND,
                        .timeout_ns = 600 * MU_SECOND,
                        .script_length = -1,
                        .needs_majority = true,
                        .is_measuring = true};
    sim_create(ranks, -1, 0);
    figures.form = measure(SIM_THINKING, notes);
    world.processes[ranks / 2].is_excused = world.has_harm = true;
    sim_kill(&world.processes[ranks / 2]);
    figures.name_dead = measure(SIM_INFORMING, notes);
    for (int index = 0; index < ranks; index++)
        resume(&world.actors[index]);
    figures.shrink = measure(SIM_THINKING, notes);
    world.processes[ranks / 3].is_excused = true;
    world.processes[ranks / 3].frozen = 1;
    figures.name_frozen = measure(SIM_INFORMING, notes);
    figures.result = world.result;
    sim_destroy();
    free(notes);
    return figures;
}
