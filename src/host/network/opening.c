/* The start of every collective: each machine's ranks report to its leader, the leaders exchange in
 * a butterfly, and each tells its ranks. Every message carries the signature, and is sent only
 * after those before it have agreed, so whoever gets to the end knows that all ranks made the same
 * call. Piggybacked data is reduced on the way. */
#include "host/network/run.h"
#include "host/reduce/reduce.h"

static size_t element_bytes(const mu_piggyback *piggyback) {
    return piggyback->count * mu_dtypes[piggyback->dtype].size;
}

static size_t partial_bytes(const mu_piggyback *piggyback) {
    return piggyback->count * mu_partial_size(piggyback->dtype, piggyback->op);
}

static int leader_of(const mu_run *run, int machine) {
    return mu_placement_rank(run->placement, machine, 0);
}

static char *from_member(const mu_piggyback *piggyback, int place) {
    return piggyback->count ? piggyback->from_members + (place - 1) * element_bytes(piggyback)
                            : NULL;
}

static void reduce(const mu_run *run, const void *const *sources, int count, void *out,
                   mu_stage stage) {
    const mu_piggyback *piggyback = &run->piggyback;
    mu_reduction reduction = {.sources = sources,
                              .source_count = count,
                              .divisor = run->placement->size,
                              .count = piggyback->count,
                              .out = out};
    mu_reduce_stage(&reduction, piggyback->dtype, piggyback->op, stage);
}

static void fold_members(mu_run *run) {
    mu_piggyback *piggyback = &run->piggyback;
    piggyback->so_far = piggyback->in;
    if (piggyback->count == 0 ||
        (mu_run_count_members(run) == 1 && partial_bytes(piggyback) == element_bytes(piggyback)))
        return;
    piggyback->sources[0] = piggyback->in;
    for (int place = 1; place < mu_run_count_members(run); place++)
        piggyback->sources[place] = from_member(piggyback, place);
    reduce(run, piggyback->sources, mu_run_count_members(run), piggyback->ours,
           MU_ELEMENTS_TO_PARTIAL);
    piggyback->so_far = piggyback->ours;
}

/* Both ends put the lower machine first, so that they get the same bits. */
static void fold_partner(mu_run *run, int partner, bool last) {
    mu_piggyback *piggyback = &run->piggyback;
    bool first = run->placement->machine < partner;
    const void *pair[] = {first ? piggyback->so_far : piggyback->theirs,
                          first ? piggyback->theirs : piggyback->so_far};
    if (piggyback->count == 0)
        return;
    reduce(run, pair, 2, last ? piggyback->result : piggyback->ours,
           last ? MU_PARTIALS_TO_ELEMENTS : MU_PARTIALS_TO_PARTIAL);
    piggyback->so_far = piggyback->ours;
}

static void hear_members(mu_run *run) {
    for (int place = 1; place < mu_run_count_members(run); place++)
        mu_run_recv(run, mu_run_member(run, place), from_member(&run->piggyback, place),
                    element_bytes(&run->piggyback));
}

static void tell_members(mu_run *run) {
    for (int place = 1; place < mu_run_count_members(run); place++)
        mu_run_send(run, mu_run_member(run, place), run->piggyback.result,
                    element_bytes(&run->piggyback));
}

/* The result may land on the input, since it cannot come before all of that has been read. */
static void delegate(mu_run *run, int rank, const void *data, size_t bytes) {
    mu_run_send(run, rank, data, bytes);
    mu_run_recv(run, rank, run->piggyback.result, element_bytes(&run->piggyback));
}

/* For a leader beyond the width of the tree. */
static bool step_outside_tree(mu_run *run, int step) {
    int partner = run->placement->machine - mu_run_tree_width(run);
    if (step == 1)
        delegate(run, leader_of(run, partner), run->piggyback.so_far,
                 partial_bytes(&run->piggyback));
    else if (step == 2)
        tell_members(run);
    return step <= 2;
}

static bool step_in_tree(mu_run *run, int step) {
    mu_piggyback *piggyback = &run->piggyback;
    int machine = run->placement->machine;
    int width = mu_run_tree_width(run);
    int outsider = machine + width < run->placement->machines ? machine + width : -1;
    if (step == 1) {
        if (outsider >= 0)
            mu_run_recv(run, leader_of(run, outsider), piggyback->theirs, partial_bytes(piggyback));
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
        mu_run_send(run, partner, piggyback->so_far, partial_bytes(piggyback));
        mu_run_recv(run, partner, piggyback->theirs, partial_bytes(piggyback));
        return true;
    }
    if (outsider >= 0)
        mu_run_send(run, leader_of(run, outsider), piggyback->result, element_bytes(piggyback));
    tell_members(run);
    return true;
}

void mu_opening_complete_for_pair(mu_run *run) {
    if (!run->has_sent)
        mu_run_send(run, 1 - run->placement->rank, NULL, 0);
    if (!run->has_received)
        mu_run_recv(run, 1 - run->placement->rank, NULL, 0);
}

bool mu_opening_step(mu_run *run) {
    const mu_placement *placement = run->placement;
    int leader = leader_of(run, placement->machine);
    int step = run->steps++;
    if (placement->rank != leader) {
        if (step == 0)
            delegate(run, leader, run->piggyback.in, element_bytes(&run->piggyback));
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
