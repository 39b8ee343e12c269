/* One collective under way between machines. It goes in steps: each posts some messages, and the
 * next begins when all of them are over. Two ranks post their messages in the same order. */
#ifndef MU_HOST_NETWORK_RUN_H
#define MU_HOST_NETWORK_RUN_H

#include "host/match.h"
#include "host/network/placement.h"

/* Memory that collectives with data use, one at a time. It only grows. */
typedef struct mu_scratch {
    char *data;
    size_t capacity;
} mu_scratch;

/* Hands out runs of scratch memory. With no base it only counts them, so that one function can both
 * measure a layout and lay it out. */
typedef struct mu_arena {
    char *base;
    size_t used;
} mu_arena;

static inline void *mu_arena_take(mu_arena *arena, size_t bytes) {
    char *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += mu_round_up(bytes, MU_CACHE_LINE);
    return start;
}

/* A reduction's operand: elements, or the partials of several ranks. */
typedef struct mu_operand {
    const char *data;
    bool partial;
} mu_operand;

/* The data of a small collective, which rides on the opening's messages as a reduction. */
typedef struct mu_piggyback {
    size_t count; /* 0: there is none */
    muster_dtype dtype;
    muster_op op;
    const char *in;
    char *result;
    /* Scratch. */
    char *image;
    char *spare;
    char *from_members;
    char *ours;
    char *theirs;
    const void **sources;
    const char *so_far; /* partials */
} mu_piggyback;

/* The stages of a large collective, which it goes through once for each chunk of its blocks. */
typedef struct mu_stages {
    const struct mu_stage_kind *list;
    size_t stage;
    size_t round;
    size_t rounds;
    size_t chunk; /* elements */
    /* Scratch. */
    char *from_members;
    char *relayed;
    char *from_machines;
    char *folded;
    char *result;
    const void **sources;
    mu_operand *operands;
} mu_stages;

typedef struct mu_run {
    const mu_placement *placement;
    mu_match *match;
    mu_op *op;
    enum { MU_RUN_OPENING, MU_RUN_STAGES, MU_RUN_COUNTS, MU_RUN_STUCK, MU_RUN_OVER } phase;
    int steps; /* of the opening, begun so far */
    mu_message *messages;
    size_t posted;
    size_t finished;
    bool has_sent;
    bool has_received;
    mu_piggyback piggyback;
    mu_stages stages;
    size_t *counts;
} mu_run;

static inline mu_message *mu_run_add(mu_run *run, int peer, const void *data, size_t bytes) {
    mu_message *message = &run->messages[run->posted++];
    *message = (mu_message){.op = run->op,
                            .data = (char *)data,
                            .bytes = bytes,
                            .peer = peer,
                            .context = MU_CONTEXT_COLLECTIVE};
    return message;
}

static inline void mu_run_send(mu_run *run, int peer, const void *data, size_t bytes) {
    run->has_sent = true;
    mu_match_send(run->match, mu_run_add(run, peer, data, bytes));
}

static inline void mu_run_recv(mu_run *run, int peer, void *data, size_t bytes) {
    run->has_received = true;
    mu_match_recv(run->match, mu_run_add(run, peer, data, bytes));
}

static inline int mu_run_count_members(const mu_run *run) {
    return mu_placement_count(run->placement, run->placement->machine);
}

static inline int mu_run_member(const mu_run *run, int place) {
    return mu_placement_rank(run->placement, run->placement->machine, place);
}

/* Whether the stages need no opening before them. Those of a scan or an all_to_all_v do. */
static inline bool mu_run_is_for_pair(const mu_run *run) {
    const mu_signature *signature = &run->op->signature;
    return run->placement->size == 2 && !mu_kind_scans(signature->kind) &&
           !(signature->kind == MU_ALL_TO_ALL && (signature->flags & MU_UNEVEN));
}

/* The largest power of two that is at most the number of machines. Machine m + that folds into m
 * first; the rest is a balanced tree. Small and large reductions both keep to this order. */
static inline int mu_run_tree_width(const mu_run *run) {
    return 1 << (31 - __builtin_clz((unsigned)run->placement->machines));
}

/* opening.c. Ends the last step and begins the next; false if there is none. */
bool mu_opening_step(mu_run *run);

/* In place of that, for two ranks. Every message carries the signature, so the first stage can
 * compare the calls; this adds an empty message for each direction that it did not use. */
void mu_opening_complete_for_pair(mu_run *run);

/* piggyback.c */
/* Sets the piggyback's count, type and op. True if the opening does the whole collective. */
bool mu_piggyback_choose(mu_run *run);
void mu_piggyback_lay_out(mu_run *run, mu_arena *arena);
void mu_piggyback_load(mu_run *run);
void mu_piggyback_unload(const mu_run *run);
/* Whether an all_to_all_v's opening has shown that each pair agrees on its count. */
bool mu_piggyback_counts_agree(const mu_run *run);

/* stages.c */
void mu_stages_plan(mu_run *run);
void mu_stages_lay_out(mu_run *run, mu_arena *arena);
/* As mu_opening_step. */
bool mu_stages_step(mu_run *run);
/* The most messages of any step. */
size_t mu_stages_most_messages(const mu_placement *placement);

#endif
