#include "host/network/placement.h"

#include "base/error.h"

#include <stdlib.h>

static uint64_t machine_id(const mu_health *health, int rank) {
    return mu_health_peer(health, rank)->machine;
}

static int compare_ranks(const void *left, const void *right, void *health) {
    int a = *(const int *)left, b = *(const int *)right;
    if (machine_id(health, a) == machine_id(health, b))
        return a - b;
    return machine_id(health, a) < machine_id(health, b) ? -1 : 1;
}

static void number_machines(mu_placement *placement, const mu_health *health) {
    int *sorted = placement->ranks;
    int *leader_of = placement->position_of;
    for (int rank = 0; rank < placement->size; rank++)
        sorted[rank] = rank;
    qsort_r(sorted, placement->size, sizeof *sorted, compare_ranks, (void *)health);
    for (int at = 0; at < placement->size; at++) {
        bool leads =
            at == 0 || machine_id(health, sorted[at]) != machine_id(health, sorted[at - 1]);
        leader_of[sorted[at]] = leads ? sorted[at] : leader_of[sorted[at - 1]];
    }
    for (int rank = 0; rank < placement->size; rank++)
        placement->machine_of[rank] = leader_of[rank] == rank
                                          ? placement->machines++
                                          : placement->machine_of[leader_of[rank]];
}

static void order_ranks(mu_placement *placement) {
    int *starts = placement->starts;
    for (int rank = 0; rank < placement->size; rank++)
        placement->position_of[rank] = starts[placement->machine_of[rank] + 1]++;
    for (int machine = 0; machine < placement->machines; machine++) {
        placement->crowd = MU_MAX(placement->crowd, starts[machine + 1]);
        starts[machine + 1] += starts[machine];
    }
    for (int rank = 0; rank < placement->size; rank++) {
        placement->position_of[rank] += starts[placement->machine_of[rank]];
        placement->ranks[placement->position_of[rank]] = rank;
    }
}

muster_status mu_placement_read(mu_placement *placement, const mu_ledger *ledger,
                                const mu_health *health) {
    size_t size = ledger->size;
    *placement = (mu_placement){.rank = ledger->rank, .size = ledger->size};
    placement->ranks = calloc(4 * size + 1, sizeof(int));
    if (!placement->ranks)
        return mu_out_of_memory();
    placement->position_of = placement->ranks + size;
    placement->machine_of = placement->ranks + 2 * size;
    placement->starts = placement->ranks + 3 * size;
    number_machines(placement, health);
    order_ranks(placement);
    placement->machine = placement->machine_of[ledger->rank];
    return MUSTER_OK;
}

void mu_placement_free(mu_placement *placement) {
    free(placement->ranks);
}
