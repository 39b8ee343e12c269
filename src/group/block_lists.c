/* The blocks of muster_all_to_all_list, which become offsets from the lowest block of each side. */
#include "group/describe.h"

#include <stdlib.h>

typedef struct extent {
    uintptr_t start;
    uintptr_t end;
    bool is_output;
} extent;

typedef struct side {
    const char *const *blocks;
    const size_t *counts;
    bool is_output;
} side;

/* Fills in an extent and a place for each rank. Those of an empty block are zero. */
static muster_status read_side(const mu_op *op, side given, extent *extents, size_t *places,
                               const char **lowest) {
    size_t element = mu_op_element_size(op);
    const char *name = given.is_output ? "output" : "input";
    for (int rank = 0; rank < op->ledger->size; rank++) {
        uintptr_t start = given.counts[rank] ? (uintptr_t)given.blocks[rank] : 0;
        MU_REFUSE_IF(given.counts[rank] && !start, "the %s for rank %d is NULL", name, rank);
        MU_REFUSE_IF(start % element, "the %s for rank %d is not aligned for %s", name, rank,
                     mu_dtypes[op->signature.dtype].name);
        extents[rank] = (extent){start, start + given.counts[rank] * element, given.is_output};
        if (start && (!*lowest || start < (uintptr_t)*lowest))
            *lowest = given.blocks[rank];
    }
    for (int rank = 0; rank < op->ledger->size; rank++)
        places[rank] =
            given.counts[rank] ? (extents[rank].start - (uintptr_t)*lowest) / element : 0;
    return MUSTER_OK;
}

static int compare_starts(const void *left, const void *right) {
    uintptr_t a = ((const extent *)left)->start;
    uintptr_t b = ((const extent *)right)->start;
    return (a > b) - (a < b);
}

/* Inputs may overlap each other. */
static muster_status refuse_overlap(extent *extents, size_t count) {
    uintptr_t end_of_all = 0;
    uintptr_t end_of_outputs = 0;
    qsort(extents, count, sizeof *extents, compare_starts);
    for (const extent *next = extents; next < extents + count; next++) {
        MU_REFUSE_IF(next->start < (next->is_output ? end_of_all : end_of_outputs),
                     "an output overlaps another block");
        end_of_all = MU_MAX(end_of_all, next->end);
        end_of_outputs = next->is_output ? next->end : end_of_outputs;
    }
    return MUSTER_OK;
}

static muster_status read_sides(const mu_arguments *arguments, mu_op *op, extent *extents) {
    size_t size = op->ledger->size;
    const char *out = NULL;
    op->device.places = op->out_starts + size + 1;
    MU_TRY(read_side(op, (side){arguments->in, arguments->in_counts, false}, extents,
                     op->device.places, &op->in));
    MU_TRY(read_side(op, (side){arguments->out, arguments->out_counts, true}, extents + size,
                     op->device.places + size, &out));
    op->out = (char *)out;
    op->bytes = MU_MAX(mu_op_in_bytes(op), mu_op_out_bytes(op));
    return refuse_overlap(extents, 2 * size);
}

muster_status mu_read_block_lists(const mu_arguments *arguments, mu_op *op) {
    if (!mu_op_on_device(op))
        return mu_error(MUSTER_ERR_UNSUPPORTED,
                        "host memory takes no list of blocks; use muster_all_to_all_v");
    MU_REFUSE_IF(!arguments->in || !arguments->out, "a list of blocks is NULL");
    extent *extents = calloc(2 * (size_t)op->ledger->size, sizeof *extents);
    if (!extents)
        return mu_ledger_fail_here(op->ledger, mu_out_of_memory());
    muster_status status = read_sides(arguments, op, extents);
    free(extents);
    return status;
}
