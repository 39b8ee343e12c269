/* The start of every collective: each machine's ranks report to its leader, the leaders exchange in
 * a butterfly, and each tells its ranks. Every message carries the signature, and is sent only
 * after those before it have agreed, so whoever gets to the end knows that all ranks made the same
 * call. The cargo is reduced on the way. */
#include "host/network/run.h"
#include "host/reduce/reduce.h"

static size_t element_bytes(const mu_cargo *cargo) {
    return cargo->count * mu_dtypes[cargo->dtype].size;
}

static size_t partial_bytes(const mu_cargo *cargo) {
    return cargo->count * mu_partial_size(cargo->dtype, cargo->op);
}

static int leader_of(const mu_run *run, int machine) {
    return mu_placement_rank(run->placement, machine, 0);
}

static char *from_member(const mu_cargo *cargo, int place) {
    return cargo->count ? cargo->from_members + (place - 1) * element_bytes(cargo) : NULL;
}

static void reduce(const mu_run *run, const void *const *sources, int count, void *out,
                   mu_stage stage) {
    const mu_cargo *cargo = &run->cargo;
    mu_reduction reduction = {.sources = sources,
                              .source_count = count,
                              .divisor = run->placement->size,
                              .count = cargo->count,
                              .out = out};
    mu_reduce_stage(&reduction, cargo->dtype, cargo->op, stage);
}

static void fold_members(mu_run *run) {
    mu_cargo *cargo = &run->cargo;
    cargo->so_far = cargo->in;
    if (cargo->count == 0 ||
        (mu_run_count_members(run) == 1 && partial_bytes(cargo) == element_bytes(cargo)))
        return;
    cargo->sources[0] = cargo->in;
    for (int place = 1; place < mu_run_count_members(run); place++)
        cargo->sources[place] = from_member(cargo, place);
    reduce(run, cargo->sources, mu_run_count_members(run), cargo->ours, MU_ELEMENTS_TO_PARTIAL);
    cargo->so_far = cargo->ours;
}

/* Both ends put the lower machine first, so that they get the same bits. */
static void fold_partner(mu_run *run, int partner, bool last) {
    mu_cargo *cargo = &run->cargo;
    bool first = run->placement->machine < partner;
    const void *pair[] = {first ? cargo->so_far : cargo->theirs,
                          first ? cargo->theirs : cargo->so_far};
    if (cargo->count == 0)
        return;
    reduce(run, pair, 2, last ? cargo->result : cargo->ours,
           last ? MU_PARTIALS_TO_ELEMENTS : MU_PARTIALS_TO_PARTIAL);
    cargo->so_far = cargo->ours;
}

static void hear_members(mu_run *run) {
    for (int place = 1; place < mu_run_count_members(run); place++)
        mu_run_recv(run, mu_run_member(run, place), from_member(&run->cargo, place),
                    element_bytes(&run->cargo));
}

static void tell_members(mu_run *run) {
    for (int place = 1; place < mu_run_count_members(run); place++)
        mu_run_send(run, mu_run_member(run, place), run->cargo.result, element_bytes(&run->cargo));
}

/* The result may land on the input, since it cannot come before all of that has been read. */
static void delegate(mu_run *run, int rank, const void *data, size_t bytes) {
    mu_run_send(run, rank, data, bytes);
    mu_run_recv(run, rank, run->cargo.result, element_bytes(&run->cargo));
}

/* For a leader beyond the width of the tree. */
static bool step_outside_tree(mu_run *run, int step) {
    int partner = run->placement->machine - mu_run_tree_width(run);
    if (step == 1)
        delegate(run, leader_of(run, partner), run->cargo.so_far, partial_bytes(&run->cargo));
    else if (step == 2)
        tell_members(run);
    return step <= 2;
}

static bool step_in_tree(mu_run *run, int step) {
    mu_cargo *cargo = &run->cargo;
    int machine = run->placement->machine;
    int width = mu_run_tree_width(run);
    int outsider = machine + width < run->placement->machines ? machine + width : -1;
    if (step == 1) {
        if (outsider >= 0)
            mu_run_recv(run, leader_of(run, outsider), cargo->theirs, partial_bytes(cargo));
        return true;
    }
    int64_t distance = INT64_C(1) << (step - 2);
    if (distance > width)
        return false;
    if (distance > 1)
        fold_partner(run, machine ^ (int)(distance / 2), distance == width);
    else if (outsider >= 0)
        fold_partner(run, outsider, false);
    if (distance < width) {
        int partner = leader_of(run, machine ^ (int)distance);
        mu_run_send(run, partner, cargo->so_far, partial_bytes(cargo));
        mu_run_recv(run, partner, cargo->theirs, partial_bytes(cargo));
        return true;
    }
    if (outsider >= 0)
        mu_run_send(run, leader_of(run, outsider), cargo->result, element_bytes(cargo));
    tell_members(run);
    return true;
}

bool mu_opening_step(mu_run *run) {
    const mu_placement *placement = run->placement;
    int leader = leader_of(run, placement->machine);
    int step = run->steps++;
    if (placement->rank != leader) {
        if (step == 0)
            delegate(run, leader, run->cargo.in, element_bytes(&run->cargo));
        return step == 0;
    }
    if (step == 0) {
        hear_members(run);
        return true;
    }
    if (step == 1)
        fold_members(run);
    return placement->machine < mu_run_tree_width(run) ? step_in_tree(run, step)
                                                       : step_outside_tree(run, step);
}
