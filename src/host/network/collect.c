/* The stages that reduce each piece: on every machine at its relay, and then at its owner. */
#include "host/network/pieces.h"

/* In scratch memory, the chunk of elements or of partials at `index`. */
static mu_block slot(const mu_run *run, size_t index, mu_block piece, bool partial) {
    size_t size = partial ? partial_size(run) : mu_op_element_size(run->op);
    return (mu_block){index * run->stages.chunk * partial_size(run),
                      piece.count / mu_op_element_size(run->op) * size};
}

static void reduce(const mu_run *run, const void *const *sources, int count, mu_block piece,
                   void *out, mu_stage stage) {
    mu_reduction reduction = {.sources = sources,
                              .source_count = count,
                              .divisor = run->placement->size,
                              .count = piece.count / mu_op_element_size(run->op),
                              .out = out};
    mu_reduce_stage(&reduction, run->op->signature.dtype, run->op->signature.op, stage);
}

void mu_collect_at_relays(mu_run *run) {
    size_t index = 0;
    for (int owner = 0; owner < run->placement->size && mu_run_count_members(run) > 1; owner++) {
        mu_block piece = piece_of(run, owner);
        if (!relays(run, owner))
            send_piece(run, relay_of(run, owner), run->op->in, piece);
        for (int place = 0; place < mu_run_count_members(run) && relays(run, owner);
             place++, index++) {
            if (mu_run_member(run, place) != run->placement->rank)
                recv_piece(run, mu_run_member(run, place), run->stages.from_members,
                           slot(run, index, piece, false));
        }
    }
}

/* This machine's share of the `index`th piece that this rank relays. A lone rank's needs no work.
 */
static mu_operand fold_members(mu_run *run, size_t index, mu_block piece) {
    mu_stages *stages = &run->stages;
    const char *own = run->op->in + piece.start;
    int members = mu_run_count_members(run);
    if (members == 1)
        return (mu_operand){own, false};
    for (int place = 0; place < members; place++)
        stages->sources[place] =
            mu_run_member(run, place) == run->placement->rank
                ? own
                : stages->from_members + slot(run, index * members + place, piece, false).start;
    char *out = stages->relayed + slot(run, index, piece, true).start;
    reduce(run, stages->sources, members, piece, out, MU_ELEMENTS_TO_PARTIAL);
    return (mu_operand){out, true};
}

void mu_collect_at_owners(mu_run *run) {
    const mu_placement *placement = run->placement;
    mu_stages *stages = &run->stages;
    size_t index = 0;
    for (int owner = 0; owner < placement->size; owner++) {
        mu_block piece = piece_of(run, owner);
        index += relays(run, owner);
        if (!relays(run, owner) || piece.count == 0)
            continue;
        mu_operand share = fold_members(run, index - 1, piece);
        if (owner == placement->rank)
            stages->operands[placement->machine] = share;
        else
            mu_run_send(run, owner, share.data, slot(run, 0, piece, share.partial).count);
    }
    for (int distance = 1; distance < placement->machines; distance++) {
        int machine = machine_on(run, distance);
        bool partial = mu_placement_count(placement, machine) > 1;
        mu_block room = slot(run, machine, piece_of(run, placement->rank), partial);
        stages->operands[machine] = (mu_operand){stages->from_machines + room.start, partial};
        recv_piece(run, mu_placement_relay(placement, machine, placement->rank),
                   stages->from_machines, room);
    }
}

static char *folded_at(const mu_run *run, int machine, mu_block piece) {
    return run->stages.folded + slot(run, machine, piece, true).start;
}

static void widen(mu_run *run, int machine, mu_block piece) {
    mu_operand *operand = &run->stages.operands[machine];
    const void *source = operand->data;
    if (!operand->partial && partial_size(run) != mu_op_element_size(run->op)) {
        reduce(run, &source, 1, piece, folded_at(run, machine, piece), MU_ELEMENTS_TO_PARTIAL);
        operand->data = folded_at(run, machine, piece);
    }
    operand->partial = true;
}

/* Folds machine `high` into `low`, or both into `result` unless that is NULL. */
static void fold_pair(mu_run *run, int low, int high, mu_block piece, char *result) {
    mu_operand *operands = run->stages.operands;
    if (operands[low].partial != operands[high].partial) {
        widen(run, low, piece);
        widen(run, high, piece);
    }
    const void *pair[] = {operands[low].data, operands[high].data};
    char *out = result ? result : folded_at(run, low, piece);
    reduce(run, pair, 2, piece, out,
           (operands[low].partial ? MU_PARTIALS_TO_ELEMENTS : 0) |
               (result ? 0 : MU_ELEMENTS_TO_PARTIAL));
    operands[low] = (mu_operand){out, true};
}

static char *place_for_result(const mu_run *run) {
    if (!run->op->out)
        return run->stages.result;
    return run->op->out +
           (is_sliced(run->op) ? piece_of(run, run->placement->rank) : lone_piece(run)).start;
}

void mu_collect_fold(mu_run *run) {
    mu_block piece = piece_of(run, run->placement->rank);
    int width = mu_run_tree_width(run);
    if (piece.count == 0)
        return;
    for (int machine = width; machine < run->placement->machines; machine++)
        fold_pair(run, machine - width, machine, piece, NULL);
    for (int distance = 1; distance < width; distance *= 2) {
        for (int low = 0; low < width; low += 2 * distance)
            fold_pair(run, low, low + distance, piece,
                      2 * distance == width ? place_for_result(run) : NULL);
    }
}

void mu_collect_lay_out(mu_run *run, mu_arena *arena) {
    const mu_placement *placement = run->placement;
    mu_stages *stages = &run->stages;
    size_t members = mu_run_count_members(run);
    size_t relayed = 0;
    size_t bytes = stages->chunk * partial_size(run);
    for (int owner = 0; owner < placement->size && members > 1; owner++)
        relayed += relays(run, owner);
    stages->from_members = mu_arena_take(arena, relayed * members * bytes);
    stages->relayed = mu_arena_take(arena, relayed * bytes);
    stages->from_machines = mu_arena_take(arena, placement->machines * bytes);
    stages->folded = mu_arena_take(arena, placement->machines * bytes);
    stages->result = mu_arena_take(arena, bytes);
    stages->sources = mu_arena_take(arena, members * sizeof(void *));
    stages->operands = mu_arena_take(arena, placement->machines * sizeof(mu_operand));
}
