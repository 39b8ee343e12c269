#include "host/network/collectives.h"

#include "base/error.h"
#include "host/mismatch.h"
#include "host/network/run.h"

#include <limits.h>
#include <stdlib.h>

/* Collectives that only compare signatures overlap, so that a burst of GPU calls costs one trip
 * through the network and not one each. Any other runs alone. */
enum { WINDOW = 64, MOST_STEPS_PER_POLL = 16 };

struct mu_collectives {
    mu_ledger *ledger;
    mu_match *match;
    mu_placement placement;
    mu_scratch scratch;
    mu_message *messages; /* for the openings of all runs */
    size_t messages_per_run;
    uint64_t started;
    uint64_t ended;
    bool alone;
    bool has_stages;
    mu_message *stage_messages; /* in scratch memory */
    mu_run runs[WINDOW];
};

muster_status mu_collectives_create(mu_ledger *ledger, mu_health *health, mu_match *match,
                                    mu_collectives **collectives) {
    mu_collectives *self = *collectives = calloc(1, sizeof *self);
    if (!self)
        return mu_out_of_memory();
    self->ledger = ledger;
    self->match = match;
    MU_TRY(mu_placement_read(&self->placement, ledger, health));
    self->messages_per_run = mu_placement_count(&self->placement, self->placement.machine) + 1;
    self->messages = calloc(WINDOW * self->messages_per_run, sizeof *self->messages);
    return self->messages ? MUSTER_OK : mu_out_of_memory();
}

void mu_collectives_destroy(mu_collectives *collectives) {
    if (!collectives)
        return;
    mu_placement_free(&collectives->placement);
    free(collectives->scratch.data);
    free(collectives->messages);
    free(collectives);
}

/* ---- Starting ---- */

static void lay_out(mu_collectives *self, mu_run *run, mu_arena *arena) {
    bool pairwise = run->op->signature.kind == MU_ALL_TO_ALL && run->op->in_starts;
    mu_piggyback_lay_out(run, arena);
    if (self->has_stages)
        mu_stages_lay_out(run, arena);
    if (pairwise)
        run->counts = mu_arena_take(arena, 2 * sizeof(size_t) * self->placement.size);
    if (self->has_stages || pairwise)
        self->stage_messages =
            mu_arena_take(arena, mu_stages_most_messages(&self->placement) * sizeof(mu_message));
}

static bool provide_scratch(mu_collectives *self, mu_run *run) {
    mu_scratch *scratch = &self->scratch;
    mu_arena needed = {.used = MU_CACHE_LINE};
    lay_out(self, run, &needed);
    if (needed.used > scratch->capacity) {
        free(scratch->data);
        scratch->data = malloc(needed.used);
        scratch->capacity = scratch->data ? needed.used : 0;
    }
    if (!scratch->data)
        return false;
    lay_out(self, run, &(mu_arena){scratch->data, -(uintptr_t)scratch->data % MU_CACHE_LINE});
    return true;
}

static bool start_next(mu_collectives *self, mu_list *waiting) {
    bool idle = self->started == self->ended;
    if (mu_list_empty(waiting) || (!idle && self->alone) || self->started - self->ended == WINDOW)
        return false;
    size_t index = self->started % WINDOW;
    mu_run *run = &self->runs[index];
    *run = (mu_run){.placement = &self->placement,
                    .match = self->match,
                    .op = MU_CONTAINER(waiting->next, mu_op, host.link),
                    .messages = self->messages + index * self->messages_per_run};
    bool has_stages = !mu_piggyback_choose(run);
    bool alone = has_stages || run->piggyback.count > 0;
    if (alone && !idle)
        return false;
    mu_list_remove(waiting->next);
    self->started++;
    self->alone = alone;
    self->has_stages = has_stages;
    if (has_stages)
        mu_stages_plan(run);
    if (alone && !provide_scratch(self, run))
        mu_fail_host(self->ledger, MUSTER_ERR_SYSTEM, "out of memory for a collective");
    else if (run->piggyback.count > 0)
        mu_piggyback_load(run);
    return true;
}

/* ---- An all_to_all_v in which some pair disagrees: finding out which ---- */

static void swap_counts(mu_run *run) {
    int size = run->placement->size;
    for (int peer = 0; peer < size; peer++) {
        run->counts[peer] = mu_op_in_block(run->op, peer).count;
        mu_run_send(run, peer, &run->counts[peer], sizeof(size_t));
        mu_run_recv(run, peer, &run->counts[size + peer], sizeof(size_t));
    }
}

static void compare_counts(const mu_run *run) {
    mu_signature sent = run->op->signature;
    mu_signature expected = sent;
    for (int peer = 0; peer < run->placement->size; peer++) {
        sent.count = run->counts[run->placement->size + peer];
        expected.count = mu_op_out_block(run->op, peer).count;
        if (sent.count != expected.count) {
            mu_fail_pair_mismatch(run->op, peer, &sent, &expected);
            return;
        }
    }
}

/* ---- Stepping ---- */

static void end_opening(const mu_collectives *self, mu_run *run) {
    if (!mu_piggyback_counts_agree(run)) {
        run->phase = MU_RUN_COUNTS;
        run->messages = self->stage_messages;
        swap_counts(run);
    } else if (self->has_stages) {
        run->phase = MU_RUN_STAGES;
        run->messages = self->stage_messages;
    } else {
        run->phase = MU_RUN_OVER;
        mu_piggyback_unload(run);
    }
}

static bool step_is_over(mu_run *run) {
    while (run->finished < run->posted && run->messages[run->finished].finished)
        run->finished++;
    return run->finished == run->posted;
}

static void take_step(const mu_collectives *self, mu_run *run) {
    run->posted = run->finished = 0;
    if (run->phase == MU_RUN_OPENING && self->has_stages && mu_run_is_for_pair(run)) {
        end_opening(self, run);
        mu_stages_step(run);
        mu_opening_complete_for_pair(run);
    } else if (run->phase == MU_RUN_OPENING) {
        if (!mu_opening_step(run))
            end_opening(self, run);
    } else if (run->phase == MU_RUN_STAGES) {
        if (!mu_stages_step(run))
            run->phase = MU_RUN_OVER;
    } else {
        run->phase = MU_RUN_STUCK;
        compare_counts(run);
    }
}

/* Messages match in order, so no run may take a step before the one ahead of it has. */
static bool step_all(mu_collectives *self) {
    bool moved = false;
    int steps_ahead = INT_MAX;
    for (uint64_t number = self->ended; number < self->started; number++) {
        mu_run *run = &self->runs[number % WINDOW];
        for (int step = 0; step < MOST_STEPS_PER_POLL && run->phase < MU_RUN_STUCK &&
                           run->steps < steps_ahead && step_is_over(run);
             step++) {
            take_step(self, run);
            moved = true;
            if (mu_ledger_failure(self->ledger))
                return true;
        }
        steps_ahead = run->steps;
    }
    return moved;
}

static void end_finished(mu_collectives *self) {
    while (self->ended < self->started && self->runs[self->ended % WINDOW].phase == MU_RUN_OVER) {
        mu_op *op = self->runs[self->ended++ % WINDOW].op;
        mu_message_set_finished(&op->host);
        mu_ledger_finish_part(op);
    }
}

bool mu_collectives_advance(mu_collectives *collectives, mu_list *waiting) {
    bool moved = false;
    while (!mu_ledger_failure(collectives->ledger) && start_next(collectives, waiting))
        moved = true;
    if (mu_ledger_failure(collectives->ledger))
        return true;
    moved |= step_all(collectives);
    if (!mu_ledger_failure(collectives->ledger))
        end_finished(collectives);
    return moved;
}
