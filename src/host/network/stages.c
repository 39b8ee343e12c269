/* Large collectives. The data is cut into a piece for each rank, its owner. Reducing collects each
 * piece at its owner, and spreading is the reverse; both go through one relay on each machine, so a
 * piece crosses the network once for each machine. A round reads a chunk of the input before it
 * writes that chunk of the output, so all work in place. */
#include "host/network/run.h"
#include "host/reduce/reduce.h"

/* One chunk of every piece takes this much, within the bounds for a chunk. */
#define ROUND_BYTES (4 * MU_MIB)
#define SMALLEST_CHUNK (4 * MU_KIB)
#define LARGEST_CHUNK (512 * MU_KIB)

typedef struct mu_stage_kind {
    void (*post)(mu_run *run);
    void (*finish)(mu_run *run); /* may be NULL */
} stage_kind;

/* ---- Pieces ---- */

static bool is_sliced(const mu_op *op) {
    const mu_kind_info *kind = &mu_kinds[op->signature.kind];
    return kind->in.shape == MU_ONE_BLOCK && kind->out.shape == MU_ONE_BLOCK;
}

static size_t divide_up(size_t dividend, size_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

/* In bytes: the round's chunk of `block`. */
static mu_block chunk_of(const mu_run *run, mu_block block) {
    size_t size = mu_op_element_size(run->op);
    size_t before = MU_MIN(run->stages.round * run->stages.chunk, block.count);
    return (mu_block){(block.start + before) * size,
                      MU_MIN(run->stages.chunk, block.count - before) * size};
}

static mu_block block_of(const mu_run *run, int owner) {
    size_t count = run->op->signature.count;
    if (!is_sliced(run->op))
        return mu_op_in_block(run->op, owner);
    size_t slice = mu_round_up(divide_up(count, run->placement->size), MU_CACHE_LINE);
    size_t start = MU_MIN(owner * slice, count);
    return (mu_block){start, MU_MIN(slice, count - start)};
}

static mu_block piece_of(const mu_run *run, int owner) {
    return chunk_of(run, block_of(run, owner));
}

/* The same, for a buffer that holds this rank's block alone. */
static mu_block lone_piece(const mu_run *run) {
    return chunk_of(run, (mu_block){0, block_of(run, run->placement->rank).count});
}

static void send_piece(mu_run *run, int peer, const char *buffer, mu_block piece) {
    if (piece.count > 0)
        mu_run_send(run, peer, buffer + piece.start, piece.count);
}

static void recv_piece(mu_run *run, int peer, char *buffer, mu_block piece) {
    if (piece.count > 0)
        mu_run_recv(run, peer, buffer + piece.start, piece.count);
}

static void keep_piece(const mu_run *run, mu_block in, mu_block out) {
    if (in.count > 0 && run->op->in + in.start != run->op->out + out.start)
        memcpy(run->op->out + out.start, run->op->in + in.start, in.count);
}

/* ---- Ranks ---- */

static int count_members(const mu_run *run) {
    return mu_placement_count(run->placement, run->placement->machine);
}

static int member_at(const mu_run *run, int place) {
    return mu_placement_rank(run->placement, run->placement->machine, place);
}

static int relay_of(const mu_run *run, int owner) {
    return mu_placement_relay(run->placement, run->placement->machine, owner);
}

static bool relays(const mu_run *run, int owner) {
    return relay_of(run, owner) == run->placement->rank;
}

/* Each rank starts with its own neighbour, so that they do not all send to the same one first. */
static int rank_on(const mu_run *run, int distance) {
    return (int)(((int64_t)run->placement->rank + distance) % run->placement->size);
}

static int machine_on(const mu_run *run, int distance) {
    return (int)(((int64_t)run->placement->machine + distance) % run->placement->machines);
}

static bool is_root(const mu_run *run, int rank) {
    return run->op->signature.root == rank;
}

/* ---- Reducing ---- */

static size_t partial_size(const mu_run *run) {
    return mu_partial_size(run->op->signature.dtype, run->op->signature.op);
}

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

static void post_to_relays(mu_run *run) {
    size_t index = 0;
    for (int owner = 0; owner < run->placement->size && count_members(run) > 1; owner++) {
        mu_block piece = piece_of(run, owner);
        if (!relays(run, owner))
            send_piece(run, relay_of(run, owner), run->op->in, piece);
        for (int place = 0; place < count_members(run) && relays(run, owner); place++, index++) {
            if (member_at(run, place) != run->placement->rank)
                recv_piece(run, member_at(run, place), run->stages.from_members,
                           slot(run, index, piece, false));
        }
    }
}

/* This machine's share of the `index`th piece that this rank relays. A lone rank's needs no work.
 */
static mu_operand fold_members(mu_run *run, size_t index, mu_block piece) {
    mu_stages *stages = &run->stages;
    const char *own = run->op->in + piece.start;
    int members = count_members(run);
    if (members == 1)
        return (mu_operand){own, false};
    for (int place = 0; place < members; place++)
        stages->sources[place] =
            member_at(run, place) == run->placement->rank
                ? own
                : stages->from_members + slot(run, index * members + place, piece, false).start;
    char *out = stages->relayed + slot(run, index, piece, true).start;
    reduce(run, stages->sources, members, piece, out, MU_ELEMENTS_TO_PARTIAL);
    return (mu_operand){out, true};
}

static void post_to_owners(mu_run *run) {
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

static void fold_machines(mu_run *run) {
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

/* ---- Spreading. A broadcast's root has it all already. ---- */

static bool lacks_pieces(const mu_run *run, int rank) {
    return run->op->signature.kind != MU_BROADCAST || !is_root(run, rank);
}

static void post_from_owners(mu_run *run) {
    const mu_placement *placement = run->placement;
    mu_block own = piece_of(run, placement->rank);
    if (run->op->signature.kind == MU_ALL_GATHER)
        keep_piece(run, lone_piece(run), own);
    for (int distance = 1; distance < placement->machines; distance++) {
        int relay = mu_placement_relay(placement, machine_on(run, distance), placement->rank);
        if (lacks_pieces(run, relay))
            send_piece(run, relay, run->op->out, own);
    }
    for (int owner = 0; owner < placement->size && lacks_pieces(run, placement->rank); owner++) {
        if (owner != placement->rank && relays(run, owner))
            recv_piece(run, owner, run->op->out, piece_of(run, owner));
    }
}

static void post_from_relays(mu_run *run) {
    int rank = run->placement->rank;
    for (int owner = 0; owner < run->placement->size && count_members(run) > 1; owner++) {
        if (!relays(run, owner) && lacks_pieces(run, rank))
            recv_piece(run, relay_of(run, owner), run->op->out, piece_of(run, owner));
        for (int place = 0; place < count_members(run) && relays(run, owner); place++) {
            int member = member_at(run, place);
            if (member != rank && lacks_pieces(run, member))
                send_piece(run, member, run->op->out, piece_of(run, owner));
        }
    }
}

/* ---- To and from a root, and between all pairs ---- */

static void post_to_root(mu_run *run) {
    int rank = run->placement->rank;
    int root = run->op->signature.root;
    bool gathers = run->op->signature.kind == MU_GATHER;
    if (rank != root && gathers)
        send_piece(run, root, run->op->in, lone_piece(run));
    else if (rank != root)
        send_piece(run, root, run->stages.result, (mu_block){0, piece_of(run, rank).count});
    else if (gathers)
        keep_piece(run, lone_piece(run), piece_of(run, rank));
    for (int distance = 1; distance < run->placement->size && rank == root; distance++)
        recv_piece(run, rank_on(run, distance), run->op->out,
                   piece_of(run, rank_on(run, distance)));
}

static void post_from_root(mu_run *run) {
    int rank = run->placement->rank;
    int root = run->op->signature.root;
    if (rank != root)
        recv_piece(run, root, run->op->out,
                   is_sliced(run->op) ? piece_of(run, rank) : lone_piece(run));
    for (int distance = 1; distance < run->placement->size && rank == root; distance++)
        send_piece(run, rank_on(run, distance), run->op->in, piece_of(run, rank_on(run, distance)));
}

/* Last, for the root's output may lie on another rank's block. */
static void keep_scattered(mu_run *run) {
    if (is_root(run, run->placement->rank))
        keep_piece(run, piece_of(run, run->placement->rank), lone_piece(run));
}

static void post_exchange(mu_run *run) {
    const mu_op *op = run->op;
    for (int distance = 1; distance < run->placement->size; distance++) {
        int peer = rank_on(run, distance);
        mu_block piece = piece_of(run, peer);
        const char *from = op->in;
        if (op->in == op->out && piece.count > 0) {
            from = memcpy(run->stages.relayed + peer * run->stages.chunk * mu_op_element_size(op),
                          op->in + piece.start, piece.count);
            piece.start = 0;
        }
        send_piece(run, peer, from, piece);
    }
    for (int distance = run->placement->size - 1; distance > 0; distance--) {
        int peer = rank_on(run, distance);
        recv_piece(run, peer, op->out, chunk_of(run, mu_op_out_block(op, peer)));
    }
    keep_piece(run, piece_of(run, run->placement->rank),
               chunk_of(run, mu_op_out_block(op, run->placement->rank)));
}

/* ---- Plans ---- */

static const stage_kind to_relays = {post_to_relays, NULL};
static const stage_kind to_owners = {post_to_owners, fold_machines};
static const stage_kind from_owners = {post_from_owners, NULL};
static const stage_kind from_relays = {post_from_relays, NULL};
static const stage_kind to_root = {post_to_root, NULL};
static const stage_kind from_root = {post_from_root, NULL};
static const stage_kind scatter = {post_from_root, keep_scattered};
static const stage_kind exchange = {post_exchange, NULL};

enum { MOST_STAGES = 4 };

static const stage_kind *const plans[MU_KIND_COUNT][MOST_STAGES + 1] = {
    [MU_ALL_REDUCE] = {&to_relays, &to_owners, &from_owners, &from_relays},
    [MU_REDUCE] = {&to_relays, &to_owners, &to_root},
    [MU_REDUCE_SCATTER] = {&to_relays, &to_owners},
    [MU_BROADCAST] = {&from_root, &from_owners, &from_relays},
    [MU_ALL_GATHER] = {&from_owners, &from_relays},
    [MU_GATHER] = {&to_root},
    [MU_SCATTER] = {&scatter},
    [MU_ALL_TO_ALL] = {&exchange},
};

size_t mu_stages_most_messages(const mu_placement *placement) {
    return 2 * ((size_t)placement->size + 2 * (size_t)placement->crowd);
}

/* The ranks of an all_to_all_v may differ in their rounds, but no two in a chunk that they share.
 */
void mu_stages_plan(mu_run *run) {
    const mu_op *op = run->op;
    mu_kind kind = op->signature.kind;
    size_t size = mu_kinds[kind].reduces ? partial_size(run) : mu_op_element_size(op);
    size_t bytes =
        MU_MIN(MU_MAX(ROUND_BYTES / run->placement->size, SMALLEST_CHUNK), LARGEST_CHUNK);
    size_t longest = 1;
    for (int owner = 0; owner < run->placement->size; owner++) {
        longest = MU_MAX(longest, block_of(run, owner).count);
        if (kind == MU_ALL_TO_ALL)
            longest = MU_MAX(longest, mu_op_out_block(op, owner).count);
    }
    size_t chunk = longest;
    if (mu_kinds[kind].reduces || kind == MU_ALL_TO_ALL)
        chunk = MU_MIN(longest, bytes / MU_CACHE_LINE * MU_CACHE_LINE / size);
    run->stages =
        (mu_stages){.list = plans[kind], .chunk = chunk, .rounds = divide_up(longest, chunk)};
}

void mu_stages_lay_out(mu_run *run, mu_carver *carver) {
    const mu_placement *placement = run->placement;
    const mu_op *op = run->op;
    mu_stages *stages = &run->stages;
    if (op->signature.kind == MU_ALL_TO_ALL && op->in == op->out)
        stages->relayed =
            mu_carve(carver, placement->size * stages->chunk * mu_op_element_size(op));
    if (!mu_kinds[op->signature.kind].reduces)
        return;
    size_t members = count_members(run);
    size_t relayed = 0;
    size_t bytes = stages->chunk * partial_size(run);
    for (int owner = 0; owner < placement->size && members > 1; owner++)
        relayed += relays(run, owner);
    stages->from_members = mu_carve(carver, relayed * members * bytes);
    stages->relayed = mu_carve(carver, relayed * bytes);
    stages->from_machines = mu_carve(carver, placement->machines * bytes);
    stages->folded = mu_carve(carver, placement->machines * bytes);
    stages->result = mu_carve(carver, bytes);
    stages->sources = mu_carve(carver, members * sizeof(void *));
    stages->operands = mu_carve(carver, placement->machines * sizeof(mu_operand));
}

bool mu_stages_step(mu_run *run) {
    mu_stages *stages = &run->stages;
    if (stages->stage > 0 && stages->list[stages->stage - 1]->finish)
        stages->list[stages->stage - 1]->finish(run);
    if (!stages->list[stages->stage]) {
        stages->stage = 0;
        if (++stages->round == stages->rounds)
            return false;
    }
    stages->list[stages->stage++]->post(run);
    return true;
}
