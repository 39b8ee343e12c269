/* Puts faults back into the protocol. The linker sends these calls here. */
#include "sim/world.h"

sim_defect sim_planted;

__typeof__(mu_links_receive) __real_mu_links_receive, __wrap_mu_links_receive;
__typeof__(mu_shrink_learn_farewell) __real_mu_shrink_learn_farewell,
    __wrap_mu_shrink_learn_farewell;
__typeof__(mu_mailbox_start) __real_mu_mailbox_start, __wrap_mu_mailbox_start;
__typeof__(mu_liveness_believes) __real_mu_liveness_believes, __wrap_mu_liveness_believes;
__typeof__(mu_run_clock_at) __real_mu_run_clock_at, __wrap_mu_run_clock_at;

/* As when its link is closed before the news is flushed. */
void __wrap_mu_links_receive(mu_control *control, mu_peer *peer, mu_route route, mu_note *note) {
    mu_gone gone;
    mu_note copy = *note;
    if (sim_planted != SIM_LOST_RANK_NOT_TOLD || note->type != MU_NOTE_GONE ||
        !mu_note_take(&copy, &gone, sizeof gone) || gone.rank != control->rank)
        __real_mu_links_receive(control, peer, route, note);
}

void __wrap_mu_shrink_learn_farewell(mu_control *control, const mu_farewell *farewell) {
    if (sim_planted != SIM_LOST_RANK_NOT_TOLD)
        __real_mu_shrink_learn_farewell(control, farewell);
}

/* A rank goes to the child as soon as it knows its members. */
void __wrap_mu_mailbox_start(mu_control *control, mu_collective *collective) {
    if (sim_planted == SIM_CHANGE_NOT_AGREED && collective->key == MU_KEY_PREPARED)
        collective->state = MU_COLLECTIVE_DONE;
    else
        __real_mu_mailbox_start(control, collective);
}

bool __wrap_mu_liveness_believes(const mu_control *control, const mu_note *note) {
    return sim_planted == SIM_ONE_ACCUSER_BELIEVED || __real_mu_liveness_believes(control, note);
}

int64_t __wrap_mu_run_clock_at(const mu_run_clock *clock, int64_t system_ns) {
    return sim_planted == SIM_PAUSE_COUNTS ? system_ns - clock->paused_ns
                                           : __real_mu_run_clock_at(clock, system_ns);
}
