#include "group/describe.h"
#include "host/reduce/reduce.h"

#include <stdlib.h>

#define DEVICE_CHUNK (4 * MU_MIB)

static muster_status scan(const mu_op *op, const void *data, size_t start, size_t bytes) {
    size_t element = mu_op_element_size(op);
    size_t found = mu_find_nan(data, bytes / element, op->signature.dtype);
    if (found == bytes / element)
        return MUSTER_OK;
    return mu_error(MUSTER_ERR_INVALID, "element %zu of the input is NaN", start / element + found);
}

static muster_status scan_device(muster_group *group, const mu_op *op, const char *data,
                                 size_t bytes) {
    muster_status status = MUSTER_OK;
    void *copy = malloc(MU_MIN(bytes, DEVICE_CHUNK));
    if (!copy)
        status = mu_out_of_memory();
    for (size_t start = 0; start < bytes && status == MUSTER_OK; start += DEVICE_CHUNK) {
        size_t chunk = MU_MIN(bytes - start, DEVICE_CHUNK);
        status = mu_gpu_read(group->gpu, op->stream, data + start, copy, chunk);
        if (status == MUSTER_OK)
            status = scan(op, copy, start, chunk);
    }
    free(copy);
    return status >= MUSTER_ERR_MISMATCH ? mu_ledger_fail_here(op->ledger, status) : status;
}

static muster_status scan_list(muster_group *group, const mu_op *op) {
    size_t element = mu_op_element_size(op);
    for (int rank = 0; rank < op->ledger->size; rank++) {
        mu_block block = mu_device_in_block(op, rank);
        muster_status status = block.count ? scan_device(group, op, op->in + block.start * element,
                                                         block.count * element)
                                           : MUSTER_OK;
        if (status != MUSTER_OK)
            return mu_error(status, "%s, in the block for rank %d", muster_last_error(), rank);
    }
    return MUSTER_OK;
}

muster_status mu_refuse_nan(muster_group *group, const mu_op *op) {
    size_t bytes = mu_op_in_bytes(op);
    if (bytes == 0 || !mu_dtypes[op->signature.dtype].floating)
        return MUSTER_OK;
    if (op->device.places)
        return scan_list(group, op);
    return mu_op_on_device(op) ? scan_device(group, op, op->in, bytes) : scan(op, op->in, 0, bytes);
}
