/* What the simulator's files share. */
#ifndef TESTS_SIM_WORLD_H
#define TESTS_SIM_WORLD_H

#include "control/control.h"
#include "sim/sim.h"

enum { SIM_MOST_FAULTS = 4, SIM_MOST_STEPS = 4 };

typedef struct sim_actor sim_actor;

typedef struct sim_process {
    mu_node node;
    int index;
    bool has_ended;
    int frozen;       /* by so many faults */
    bool is_victim;   /* of a freeze or a cut, however short */
    bool is_excused;  /* from going on, and others may blame it */
    int64_t timer_ns; /* 0: none is set */
    int64_t busy_ns;  /* until when it is sending */
    mu_list sockets;
    mu_list members;
    sim_actor *actors;
    int actor_count;
} sim_process;

typedef enum sim_step {
    SIM_WORK,
    SIM_SPLIT_AND_MOVE,
    SIM_SPLIT_AND_STAY,
    SIM_GROW,
    SIM_ABORT,
    SIM_STRAGGLE,
    SIM_MISMATCH,
    SIM_STEP_KINDS
} sim_step;

/* A group as a whole: what its ranks would have in the store and on the data path. */
typedef struct sim_group {
    struct sim_group *next;
    const struct sim_group *parent;
    uint64_t origin; /* the call of the parent's that made it */
    uint64_t digest; /* of its members */
    int size;
    int joiners;         /* its last ranks */
    mu_peer_info *peers; /* `machine` is the actor's number */
    int step_count;      /* of the job's script, that came before it */
    int steps_taken;     /* by its fastest rank */
    uint64_t sequence;   /* the latest collective that any rank has posted */
    int posted;          /* by so many */
    uint64_t last;       /* the sequence of its last collective; 0: not known yet */
    bool is_upset;       /* its script breaks it */
    int completions;     /* of change number `change` */
    uint64_t change;
} sim_group;

/* One rank of one group. */
typedef struct sim_member {
    mu_control control;
    mu_list in_process;
    sim_group *group;
    sim_actor *actor;
    bool has_pending, formed, has_told, has_failed;
    mu_pending pending;
    uint64_t collectives, arrived; /* posted, and whose data is here */
    size_t gone_checked;
    int64_t closes_ns; /* 0: it is open */
    mu_collective collective;
} sim_member;

typedef enum sim_state {
    SIM_STARTING,
    SIM_GATHERING,
    SIM_FORMING,
    SIM_THINKING,
    SIM_WORKING,
    SIM_ADMITTING,
    SIM_CHANGING,
    SIM_INFORMING,
    SIM_SHRINKING,
    SIM_APPLYING,
    SIM_JOINING,
    SIM_LINGERING,
    SIM_ENDED
} sim_state;

/* The program of one rank, from group to group. */
struct sim_actor {
    int index;
    sim_process *process;
    sim_state state;
    int64_t wake_ns;      /* on its process's clock */
    int64_t call_ends_ns; /* the same */
    sim_member *member, *sibling;
    sim_step step;
    int steps_taken;
    mu_peer_info child; /* an endpoint that awaits its group, if its pid is not 0 */
    uint64_t child_number;
    mu_split_choice choice, *choices;
    sim_group *welcome;
    sim_group *finished_in;
    bool is_joiner;
};

typedef enum sim_fault_kind {
    SIM_DEATH,
    SIM_FREEZE,
    SIM_PARTITION,
    SIM_ONE_WAY,
    SIM_PAIR_CUT,
    SIM_RESET,
    SIM_DELAY,
    SIM_JOB_PAUSE,
    SIM_FAULT_KINDS
} sim_fault_kind;

typedef struct sim_fault {
    sim_fault_kind kind;
    uint32_t victims; /* processes, as bits */
    bool inward;      /* for a one-way cut: the victims are deaf, and not mute */
    int64_t trigger;  /* it comes `delay_ns` after so many changes of state */
    int64_t delay_ns;
    int64_t duration_ns; /* MU_NEVER: for good */
    bool is_armed, has_begun, is_active;
} sim_fault;

enum { SIM_MOST_JOINERS_PER_GROW = 4 };

typedef struct sim_world {
    uint64_t random;
    int64_t now;
    mu_buffer events;
    uint64_t event_count;
    mu_list connections;
    sim_result result;

    int process_count, actor_count, first_size, joiners_per_grow;
    sim_process *processes;
    sim_actor *actors;
    sim_group *groups;
    int *ranks;  /* room for any group's */
    int running; /* actors that have yet to end */

    int64_t liveness_ns, timeout_ns, work_timeout_ns;
    bool needs_majority, informs, is_measuring;
    sim_step script[SIM_MOST_STEPS];
    int script_length;
    sim_fault faults[SIM_MOST_FAULTS];
    int fault_count;
    int64_t state_changes;
    int64_t quiet_ns; /* from when no fault is in force; MU_NEVER while one is */
    int64_t outage_ns;
    bool has_long_cut, has_harm;
} sim_world;

extern sim_world world;

/* ---- world.c: time, events and processes ---- */

typedef void sim_handler(void *arg);
uint64_t sim_below(uint64_t bound);
/* As likely in each power of two. */
int64_t sim_between(int64_t lowest, int64_t highest);
void *sim_allocate(size_t count, size_t size);
void sim_at(int64_t when, sim_handler *handler, void *arg);
void sim_trace(const char *format, ...) MU_PRINTF(1, 2);
/* The first one stands, and ends the run. */
void sim_report(sim_breach breach, const char *format, ...) MU_PRINTF(2, 3);
/* Process number `doubled` (-1: none) has two ranks, as threads. */
void sim_create(int processes, int doubled, int joiners);
/* Returns false if nothing is left to happen. */
bool sim_next_event(void);
void sim_destroy(void);
/* Before and after anything is passed to a process's node. False if it does not run. */
bool sim_enter(sim_process *process);
void sim_leave(sim_process *process);
void sim_wake_at(sim_process *process, int64_t own_time);
void sim_kill(sim_process *process);

/* ---- network.c ---- */

mu_network sim_network_of(sim_process *process);
mu_address sim_address_of(int process);
/* Reads what came while it was frozen. */
void sim_network_catch_up(sim_process *process);
void sim_network_reset_some(sim_process *process);
void sim_network_end(sim_process *process);
void sim_network_free(void);

/* ---- faults.c ---- */

void sim_faults_draw(void);
void sim_faults_note_progress(void);
/* Whether the job may end; from then on no fault begins. */
bool sim_faults_are_over(void);
bool sim_is_cut(int from, int to);
int64_t sim_latency(int from, int to);

/* ---- member.c: stands in for src/health/, the ledger and the data path ---- */

/* The group with that origin and those members, which is made if need be. `parent_ranks` has -1 for
 * each of the joiners, which come last. */
sim_group *sim_group_for(const sim_member *parent, mu_child_kind kind, uint64_t number, int color,
                         const int *parent_ranks, int size, const mu_peer_info *joiners);
sim_actor *sim_actor_at(const sim_group *group, int rank);
sim_member *sim_member_open(sim_actor *actor, sim_group *group);
void sim_member_post(sim_member *member, mu_signature signature, int64_t timeout_ns);
void sim_member_close(sim_member *member);
/* Returns whether the node has to take another step. */
bool sim_member_serve(sim_member *member);
void sim_member_free(sim_member *member);

/* ---- program.c ---- */

void sim_program_start(sim_actor *actor);
/* Returns whether it did anything. */
bool sim_program_advance(sim_actor *actor);

/* ---- checks.c ---- */

void sim_check_member(sim_member *member);
void sim_check_verdict(const sim_member *member, const mu_verdict *verdict);
void sim_check_fork(const sim_group *earlier, const sim_group *later);
void sim_check_release(const sim_member *member);
void sim_check_giving_up(const sim_member *member, int min_size, const char *reason);
void sim_check_finish(const sim_actor *actor);
void sim_check_end(void);

#endif
