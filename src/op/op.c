#include "op/op.h"

#include "op/ledger.h"

static size_t side_bytes(const mu_op *op, mu_side side, const size_t *starts) {
    const mu_ledger *ledger = op->ledger;
    if (side.shape == MU_NO_BLOCK || (side.root_only && op->signature.root != ledger->rank))
        return 0;
    if (side.shape == MU_ONE_BLOCK)
        return mu_op_block(op, starts, ledger->rank).count * mu_op_element_size(op);
    mu_block last = mu_op_block(op, starts, ledger->size - 1);
    return (last.start + last.count) * mu_op_element_size(op);
}

size_t mu_op_in_bytes(const mu_op *op) {
    return side_bytes(op, mu_kinds[op->signature.kind].in, op->in_starts);
}

size_t mu_op_out_bytes(const mu_op *op) {
    return side_bytes(op, mu_kinds[op->signature.kind].out, op->out_starts);
}
