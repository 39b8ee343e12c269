/* Random collectives, and what each must leave in this rank's buffers. */
#include "model/step.h"

#include <stdlib.h>

enum { KINDS = MUSTER_ALL_TO_ALL + 1 };

static const struct {
    const char *name;
    bool reduces;
    bool splits_input;  /* it has a block for each rank */
    bool splits_output; /* it has a block from each rank */
    bool only_root_gives;
    bool only_root_gets;
} kinds[KINDS] = {
    [MUSTER_BROADCAST] = {"broadcast", .only_root_gives = true},
    [MUSTER_ALL_REDUCE] = {"all_reduce", .reduces = true},
    [MUSTER_REDUCE] = {"reduce", .reduces = true, .only_root_gets = true},
    [MUSTER_REDUCE_SCATTER] = {"reduce_scatter", .reduces = true, .splits_input = true},
    [MUSTER_ALL_GATHER] = {"all_gather", .splits_output = true},
    [MUSTER_GATHER] = {"gather", .splits_output = true, .only_root_gets = true},
    [MUSTER_SCATTER] = {"scatter", .splits_input = true, .only_root_gives = true},
    [MUSTER_ALL_TO_ALL] = {"all_to_all", .splits_input = true, .splits_output = true},
};

typedef struct collective {
    muster_collective call;
    bool uneven;
    bool symmetric;
    uint64_t seed;
    size_t counts[MODEL_MOST_RANKS][MODEL_MOST_RANKS]; /* [from][to] */
    size_t given[MODEL_MOST_RANKS];                    /* this rank's row */
    size_t got[MODEL_MOST_RANKS];                      /* and its column */
} collective;

static size_t sum(const size_t *counts, int length) {
    size_t total = 0;
    for (int i = 0; i < length; i++)
        total += counts[i];
    return total;
}

static size_t draw_block(sequence *run, size_t typical) {
    size_t choice = draw(&run->shared, 4);
    return choice == 0 ? 0 : choice == 1 ? typical : draw(&run->shared, typical + 1);
}

static size_t uneven_count(sequence *run, const collective *c, int from, int to) {
    if (!kinds[c->call.kind].splits_input && to > 0)
        return c->counts[from][0];
    if (!kinds[c->call.kind].splits_output && from > 0)
        return c->counts[0][to];
    if (c->call.kind == MUSTER_ALL_TO_ALL && c->symmetric && to < from)
        return c->counts[to][from];
    return draw_block(run, c->call.count);
}

static void draw_collective(sequence *run, collective *c, bool may_be_uneven) {
    muster_collective *call = &c->call;
    call->kind = draw(&run->shared, 5) == 0 ? MUSTER_ALL_REDUCE : draw(&run->shared, KINDS);
    do {
        call->dtype = draw(&run->shared, SERIAL_DTYPES);
        call->op = kinds[call->kind].reduces ? draw(&run->shared, SERIAL_OPS) : MUSTER_SUM;
    } while (!serial_applies(call->dtype, call->op));
    bool has_root = kinds[call->kind].only_root_gives || kinds[call->kind].only_root_gets;
    bool has_blocks = kinds[call->kind].splits_input || kinds[call->kind].splits_output;
    call->root = has_root ? (int)draw(&run->shared, run->size) : 0;
    call->count = draw_count(run, call->dtype, has_blocks ? run->size : 1);
    c->uneven = may_be_uneven && has_blocks && draw(&run->shared, 2);
    c->symmetric = !c->uneven || draw(&run->shared, 2);
    c->seed = test_random(&run->shared);
    for (int from = 0; from < run->size; from++) {
        for (int to = 0; to < run->size; to++)
            c->counts[from][to] = c->uneven ? uneven_count(run, c, from, to) : call->count;
    }
    for (int peer = 0; peer < run->size; peer++) {
        c->given[peer] = c->counts[run->rank][peer];
        c->got[peer] = c->counts[peer][run->rank];
    }
}

static void input_pattern(const sequence *run, const collective *c, int rank, pattern *input) {
    const muster_collective *call = &c->call;
    uint64_t seed = c->seed + rank;
    if (!kinds[call->kind].reduces)
        test_fill(input, PERIOD * serial_size(call->dtype), seed);
    else if (run->target->any_order)
        values_fill_exact(input, PERIOD, call->dtype, call->op, rank, run->size, seed);
    else
        values_fill_any(input, PERIOD, call->dtype, seed);
}

/* Where in the input of rank `from` the part for this rank begins. */
static size_t start_of_share(const sequence *run, const collective *c, int from) {
    return kinds[c->call.kind].splits_input ? sum(c->counts[from], run->rank) : 0;
}

static void write_expected(const sequence *run, const collective *c, char *out) {
    const muster_collective *call = &c->call;
    pattern inputs[MODEL_MOST_RANKS];
    const void *sources[MODEL_MOST_RANKS];
    for (int rank = 0; rank < run->size; rank++) {
        input_pattern(run, c, rank, &inputs[rank]);
        sources[rank] = &inputs[rank];
    }
    if (kinds[call->kind].reduces)
        serial_reduce(&inputs[call->root], sources, run->size, PERIOD, call->dtype, call->op);
    for (int from = 0; from < run->size; from++) {
        if (kinds[call->kind].splits_output || from == call->root) {
            pattern_copy(out, &inputs[from], start_of_share(run, c, from), c->got[from],
                         call->dtype);
            out += c->got[from] * serial_size(call->dtype);
        }
    }
}

typedef struct region {
    buffer *within;
    size_t offset;
    size_t count;
} region;

static region new_region(sequence *run, size_t count, muster_dtype dtype) {
    buffer *b = step_add_buffer(run, count, dtype);
    return (region){b, b->offset, count};
}

static region part_of(region whole, size_t first, size_t count, muster_dtype dtype) {
    return (region){whole.within, whole.offset + first * serial_size(dtype), count};
}

static void place_regions(sequence *run, const collective *c, bool in_place, region *in,
                          region *out) {
    muster_dtype dtype = c->call.dtype;
    bool splits_input = kinds[c->call.kind].splits_input;
    bool splits_output = kinds[c->call.kind].splits_output;
    size_t in_count = splits_input ? sum(c->given, run->size) : c->given[0];
    size_t out_count = splits_output ? sum(c->got, run->size) : c->got[0];
    if (in_place && splits_output && !splits_input) {
        *out = new_region(run, out_count, dtype);
        *in = part_of(*out, sum(c->got, run->rank), in_count, dtype);
        return;
    }
    *in = new_region(run, in_count, dtype);
    size_t first = splits_output ? 0 : start_of_share(run, c, run->rank);
    *out = in_place ? part_of(*in, first, out_count, dtype) : new_region(run, out_count, dtype);
}

/* A buffer that is not used, or is empty, is sometimes NULL. */
static void *address_of(sequence *run, region r, bool used) {
    return (!used || r.count == 0) && draw(&run->own, 2) ? NULL : r.within->allocation + r.offset;
}

static void prepare_buffers(sequence *run, collective *c) {
    muster_collective *call = &c->call;
    bool gives = !kinds[call->kind].only_root_gives || run->rank == call->root;
    bool gets = !kinds[call->kind].only_root_gets || run->rank == call->root;
    bool may_share = call->kind != MUSTER_ALL_TO_ALL || c->symmetric;
    bool in_place = call->kind == MUSTER_BROADCAST || (may_share && draw(&run->own, 3) == 0);
    region in, out;
    place_regions(run, c, in_place, &in, &out);
    if (gives) {
        pattern input;
        input_pattern(run, c, run->rank, &input);
        pattern_copy(in.within->before + in.offset, &input, 0, in.count, call->dtype);
        pattern_copy(in.within->after + in.offset, &input, 0, in.count, call->dtype);
    }
    if (gets)
        write_expected(run, c, out.within->after + out.offset);
    call->out = address_of(run, out, gets);
    call->in = call->kind == MUSTER_BROADCAST ? NULL : address_of(run, in, gives);
    step_describe(run->current, "%s", in_place ? " in place" : "");
}

static void add_collective(sequence *run, collective *c, bool may_be_uneven) {
    const muster_collective *call = &c->call;
    draw_collective(run, c, may_be_uneven);
    bool reduces = kinds[call->kind].reduces;
    step_describe(run->current, " %s%s(%zu x %s%s%s, root %d)", kinds[call->kind].name,
                  c->uneven ? "_v" : "", call->count, muster_dtype_name(call->dtype),
                  reduces ? ", " : "", reduces ? muster_op_name(call->op) : "", call->root);
    prepare_buffers(run, c);
    if (reduces && run->target->may_refuse && run->target->may_refuse(call->dtype, call->op))
        run->current->may_be_refused = true;
}

static muster_status call_even(muster_group *group, const muster_collective *c,
                               const muster_call *how) {
    switch (c->kind) {
    case MUSTER_BROADCAST:
        return muster_broadcast(group, c->out, c->count, c->dtype, c->root, how);
    case MUSTER_ALL_REDUCE:
        return muster_all_reduce(group, c->in, c->out, c->count, c->dtype, c->op, how);
    case MUSTER_REDUCE:
        return muster_reduce(group, c->in, c->out, c->count, c->dtype, c->op, c->root, how);
    case MUSTER_REDUCE_SCATTER:
        return muster_reduce_scatter(group, c->in, c->out, c->count, c->dtype, c->op, how);
    case MUSTER_ALL_GATHER:
        return muster_all_gather(group, c->in, c->out, c->count, c->dtype, how);
    case MUSTER_GATHER:
        return muster_gather(group, c->in, c->out, c->count, c->dtype, c->root, how);
    case MUSTER_SCATTER:
        return muster_scatter(group, c->in, c->out, c->count, c->dtype, c->root, how);
    default:
        return muster_all_to_all(group, c->in, c->out, c->count, c->dtype, how);
    }
}

static muster_status call_uneven(muster_group *group, const collective *all,
                                 const muster_call *how) {
    const muster_collective *c = &all->call;
    switch (c->kind) {
    case MUSTER_REDUCE_SCATTER:
        return muster_reduce_scatter_v(group, c->in, c->out, all->given, c->dtype, c->op, how);
    case MUSTER_ALL_GATHER:
        return muster_all_gather_v(group, c->in, c->out, all->got, c->dtype, how);
    case MUSTER_GATHER:
        return muster_gather_v(group, c->in, c->out, all->got, c->dtype, c->root, how);
    case MUSTER_SCATTER:
        return muster_scatter_v(group, c->in, c->out, all->given, c->dtype, c->root, how);
    default:
        return muster_all_to_all_v(group, c->in, all->given, c->out, all->got, c->dtype, how);
    }
}

void post_collective(sequence *run) {
    collective c = {0};
    add_collective(run, &c, true);
    step_upload(run);
    muster_call how = step_call(run, draw(&run->own, 3) > 0);
    step_posted(run, c.uneven ? call_uneven(run->group, &c, &how)
                              : call_even(run->group, &c.call, &how));
}

void post_coalesced(sequence *run) {
    size_t length = draw(&run->shared, 6);
    muster_collective *list = test_alloc(length * sizeof *list);
    step_describe(run->current, " coalesce");
    for (size_t i = 0; i < length; i++) {
        collective c = {0};
        add_collective(run, &c, false);
        list[i] = c.call;
    }
    step_upload(run);
    muster_call how = step_call(run, draw(&run->own, 3) > 0);
    step_posted(run, muster_coalesce(run->group, list, length, &how));
    free(list);
}
