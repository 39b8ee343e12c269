/* usage: mixed_rank lazy|eager [blocks]
 * One rank of a PyTorch job. tests/python/mixed_test.py makes the same calls on the others. */
#include "check.h"
#include "gpu_memory.h"

#include <string.h>

enum { COUNT = 1000, MOST_RANKS = 8 };

static muster_group *group;
static int rank, size;
static float *in, *out;

static void fill(float *buffer, int block, float value) {
    float data[COUNT];
    for (int i = 0; i < COUNT; i++)
        data[i] = value;
    gpu_upload(buffer + (size_t)block * COUNT, data, sizeof data);
}

static void expect(const char *call, int block, float value) {
    float data[COUNT];
    check(muster_group_flush(group));
    gpu_download(data, out + (size_t)block * COUNT, sizeof data);
    for (int i = 0; i < COUNT; i++) {
        if (data[i] != value) {
            fprintf(stderr, "%s gave %g, not %g, at %d of block %d\n", call, data[i], value, i,
                    block);
            exit(EXIT_FAILURE);
        }
    }
    fill(out, block, -1);
}

static void transfer(int from, int to) {
    if (rank == from)
        check(muster_send(group, in, COUNT, MUSTER_F32, to, NULL));
    if (rank == to) {
        check(muster_recv(group, out, COUNT, MUSTER_F32, from, NULL));
        expect("recv", 0, from + 1);
    }
}

static void make_transfers(void) {
    int previous = (rank + size - 1) % size;
    muster_transfer ring[] = {{MUSTER_SEND, in, COUNT, MUSTER_F32, (rank + 1) % size, 0},
                              {MUSTER_RECV, out, COUNT, MUSTER_F32, previous, 0}};
    for (int first = 0; first < size; first++) {
        transfer(first, (first + 1) % size);
        transfer((first + 1) % size, first);
    }
    check(muster_batch(group, ring, 2, NULL));
    expect("batch", 0, previous + 1);
}

static void make_collectives(void) {
    for (int root = 0; root < size; root++) {
        fill(out, 0, rank + 1);
        check(muster_broadcast(group, out, COUNT, MUSTER_F32, root, NULL));
        expect("broadcast", 0, root + 1);
    }
    check(muster_all_reduce(group, in, out, COUNT, MUSTER_F32, MUSTER_SUM, NULL));
    expect("all_reduce", 0, size * (size + 1) / 2.0F);
    check(muster_barrier(group, NULL));
}

static void expect_a_block_from_each(const char *call) {
    for (int block = 0; block < size; block++)
        expect(call, block, block + 1);
}

static void make_collectives_of_blocks(void) {
    check(muster_all_gather(group, in, out, COUNT, MUSTER_F32, NULL));
    expect_a_block_from_each("all_gather");
    check(muster_reduce_scatter(group, in, out, COUNT, MUSTER_F32, MUSTER_MAX, NULL));
    expect("reduce_scatter", 0, size);
    check(muster_all_to_all(group, in, out, COUNT, MUSTER_F32, NULL));
    expect_a_block_from_each("all_to_all");
    for (int root = 0; root < size; root++) {
        check(muster_reduce(group, in, out, COUNT, MUSTER_F32, MUSTER_MAX, root, NULL));
        if (rank == root)
            expect("reduce", 0, size);
        check(muster_gather(group, in, out, COUNT, MUSTER_F32, root, NULL));
        if (rank == root)
            expect_a_block_from_each("gather");
        check(muster_scatter(group, in, out, COUNT, MUSTER_F32, root, NULL));
        expect("scatter", 0, root + 1);
    }
}

int main(int argc, char **argv) {
    uint32_t flags = argc > 1 && !strcmp(argv[1], "eager") ? MUSTER_TORCH_EAGER : MUSTER_TORCH_LAZY;
    check(muster_group_open(MUSTER_OPTIONS(.device = "cuda:0", .flags = flags), &group));
    rank = muster_group_rank(group);
    size = muster_group_size(group);
    if (size > MOST_RANKS)
        return EXIT_FAILURE;
    gpu_use(0);
    in = gpu_allocate(sizeof(float) * COUNT * MOST_RANKS);
    out = gpu_allocate(sizeof(float) * COUNT * MOST_RANKS);
    for (int block = 0; block < size; block++)
        fill(in, block, rank + 1);
    make_transfers();
    make_collectives();
    puts("the C rank has the right values from transfers, broadcast, all_reduce and barrier");
    fflush(stdout);
    if (argc > 2)
        make_collectives_of_blocks();
    check(muster_group_close(group));
    return EXIT_SUCCESS;
}
