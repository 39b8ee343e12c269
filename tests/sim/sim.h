/* Runs the state machines of src/control/ for a whole job in one process, on virtual time. A seed
 * decides the job, its faults and every delay, so a run can be replayed. */
#ifndef TESTS_SIM_SIM_H
#define TESTS_SIM_SIM_H

#include <stdbool.h>
#include <stdint.h>

typedef enum sim_breach {
    SIM_CLEAN,
    SIM_MEMBERS_DIFFER,
    SIM_TWO_GROUPS,
    SIM_LEFT_BEHIND,
    SIM_FALSE_BLAME,
    SIM_FALSE_FAILURE,
    SIM_MISSED_DEADLINE,
    SIM_EARLY_RELEASE,
    SIM_HALF_LOST
} sim_breach;

typedef struct sim_result {
    sim_breach breach;
    char text[512];
    uint64_t fingerprint; /* of all that happened */
    int shrinks, splits, grows, votes, losses, accusations_held, finished;
} sim_result;

/* Faults of an earlier protocol, which tests put back to show that the simulator finds them. */
typedef enum sim_defect {
    SIM_NO_DEFECT,
    SIM_LOST_RANK_NOT_TOLD,
    SIM_CHANGE_NOT_AGREED,
    SIM_ONE_ACCUSER_BELIEVED,
    SIM_NO_SECOND_CONNECTION,
    SIM_PAUSE_COUNTS
} sim_defect;

extern sim_defect sim_planted;
/* Prints what happens. */
extern bool sim_traces;

sim_result sim_run(uint64_t seed);

typedef struct sim_phase {
    int64_t duration_ns; /* until the last rank is through */
    double mean_notes;   /* sent by a rank, heartbeats aside */
    uint64_t most_notes;
} sim_phase;

/* One job with the default settings, in which a rank dies and later another freezes. */
typedef struct sim_figures {
    sim_phase form, name_dead, shrink, name_frozen;
    sim_result result;
} sim_figures;

sim_figures sim_measure(int ranks);

#endif
