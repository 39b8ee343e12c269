/* Large collectives. The data is cut into a piece for each rank, its owner. Reducing collects each
 * piece at its owner, and spreading is the reverse; both go through one relay on each machine, so a
 * piece crosses the network once for each machine. A round reads a chunk of the input before it
 * writes that chunk of the output, so all work in place. */
#include "host/network/pieces.h"

/* One chunk of every piece takes this much, within the bounds for a chunk. */
#define ROUND_BYTES (4 * MU_MIB)
#define SMALLEST_CHUNK (4 * MU_KIB)
#define LARGEST_CHUNK (512 * MU_KIB)

typedef struct mu_stage_kind {
    void (*post)(mu_run *run);
    void (*finish)(mu_run *run); /* may be NULL */
} stage_kind;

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
    for (int owner = 0; owner < run->placement->size && mu_run_count_members(run) > 1; owner++) {
        if (!relays(run, owner) && lacks_pieces(run, rank))
            recv_piece(run, relay_of(run, owner), run->op->out, piece_of(run, owner));
        for (int place = 0; place < mu_run_count_members(run) && relays(run, owner); place++) {
            int member = mu_run_member(run, place);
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

static void post_whole_from_root(mu_run *run) {
    mu_block whole = {0, mu_op_element_size(run->op) * run->op->signature.count};
    if (is_root(run, run->placement->rank))
        send_piece(run, rank_on(run, 1), run->op->out, whole);
    else
        recv_piece(run, rank_on(run, 1), run->op->out, whole);
}

/* ---- Plans ---- */

enum { MOST_STAGES = 4 };

static const stage_kind plans[MU_KIND_COUNT][MOST_STAGES + 1] = {
    [MU_ALL_REDUCE] = {{.post = mu_collect_at_relays},
                       {mu_collect_at_owners, mu_collect_fold},
                       {.post = post_from_owners},
                       {.post = post_from_relays}},
    [MU_REDUCE] = {{.post = mu_collect_at_relays},
                   {mu_collect_at_owners, mu_collect_fold},
                   {.post = post_to_root}},
    [MU_REDUCE_SCATTER] = {{.post = mu_collect_at_relays}, {mu_collect_at_owners, mu_collect_fold}},
    [MU_BROADCAST] = {{.post = post_from_root},
                      {.post = post_from_owners},
                      {.post = post_from_relays}},
    [MU_ALL_GATHER] = {{.post = post_from_owners}, {.post = post_from_relays}},
    [MU_GATHER] = {{.post = post_to_root}},
    [MU_SCATTER] = {{post_from_root, keep_scattered}},
    [MU_ALL_TO_ALL] = {{.post = post_exchange}},
};

/* Two ranks need no relays. */
static const stage_kind pair_plans[MU_KIND_COUNT][MOST_STAGES + 1] = {
    [MU_ALL_REDUCE] = {{mu_collect_at_owners, mu_collect_fold}, {.post = post_from_owners}},
    [MU_REDUCE] = {{mu_collect_at_owners, mu_collect_fold}, {.post = post_to_root}},
    [MU_REDUCE_SCATTER] = {{mu_collect_at_owners, mu_collect_fold}},
    [MU_BROADCAST] = {{.post = post_whole_from_root}},
};

static const stage_kind *plan_for(const mu_run *run) {
    mu_kind kind = run->op->signature.kind;
    return mu_run_is_for_pair(run) && pair_plans[kind][0].post ? pair_plans[kind] : plans[kind];
}

size_t mu_stages_most_messages(const mu_placement *placement) {
    return 2 * ((size_t)placement->size + 2 * (size_t)placement->crowd);
}

/* The ranks of an all_to_all_v may differ in their rounds, but no two in a chunk that they share.
 */
void mu_stages_plan(mu_run *run) {
    const mu_op *op = run->op;
    mu_kind kind = op->signature.kind;
    if (mu_kind_scans(kind)) {
        mu_scan_plan(run);
        return;
    }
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
        (mu_stages){.list = plan_for(run), .chunk = chunk, .rounds = divide_up(longest, chunk)};
}

void mu_stages_lay_out(mu_run *run, mu_arena *arena) {
    const mu_placement *placement = run->placement;
    const mu_op *op = run->op;
    mu_stages *stages = &run->stages;
    if (op->signature.kind == MU_ALL_TO_ALL && op->in == op->out)
        stages->relayed =
            mu_arena_take(arena, placement->size * stages->chunk * mu_op_element_size(op));
    if (mu_kind_scans(op->signature.kind))
        mu_scan_lay_out(run, arena);
    else if (mu_kinds[op->signature.kind].reduces)
        mu_collect_lay_out(run, arena);
}

bool mu_stages_step(mu_run *run) {
    mu_stages *stages = &run->stages;
    if (mu_kind_scans(run->op->signature.kind))
        return mu_scan_step(run);
    if (stages->stage > 0 && stages->list[stages->stage - 1].finish)
        stages->list[stages->stage - 1].finish(run);
    if (!stages->list[stages->stage].post) {
        stages->stage = 0;
        if (++stages->round == stages->rounds)
            return false;
    }
    /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): every plan has a first stage. */
    stages->list[stages->stage++].post(run);
    return true;
}
