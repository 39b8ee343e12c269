/* Copies an array with any strides to and from contiguous memory, in C's order. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Strides are in bytes. `run` is how many bytes lie together at each index. */
__attribute__((visibility("default"))) void
muster_strided_copy(char *strided, char *packed, int dimensions, const int64_t *shape,
                    const int64_t *strides, size_t run, int unpacks);

static inline void copy_runs(char *to, int64_t to_step, const char *from, int64_t from_step,
                             int64_t count, size_t run) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, run);
}

/* With a constant size, memcpy is one instruction. */
static void copy_row(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count,
                     size_t run) {
    if (run == 4)
        copy_runs(to, to_step, from, from_step, count, 4);
    else if (run == 8)
        copy_runs(to, to_step, from, from_step, count, 8);
    else
        copy_runs(to, to_step, from, from_step, count, run);
}

void muster_strided_copy(char *strided, char *packed, int dimensions, const int64_t *shape,
                         const int64_t *strides, size_t run, int unpacks) {
    int last = dimensions - 1;
    int64_t rows = 1;
    for (int axis = 0; axis < last; axis++)
        rows *= shape[axis];
    for (int64_t row = 0; row < rows; row++, packed += shape[last] * run) {
        char *start = strided;
        int64_t rest = row;
        for (int axis = last - 1; axis >= 0; axis--) {
            start += rest % shape[axis] * strides[axis];
            rest /= shape[axis];
        }
        if (unpacks)
            copy_row(start, strides[last], packed, (int64_t)run, shape[last], run);
        else
            copy_row(packed, (int64_t)run, start, strides[last], shape[last], run);
    }
}
