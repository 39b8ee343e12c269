#include "bench/operations.h"

const bench_operation bench_operations[BENCH_OPERATION_COUNT] = {
    {"ping_pong", BENCH_SEND, BENCH_ECHOED},
    {"stream", BENCH_SEND, BENCH_FROM_ROOT},
    {"barrier", BENCH_BARRIER, 0},
    {"broadcast", BENCH_BROADCAST, BENCH_FROM_ROOT},
    {"all_reduce", BENCH_ALL_REDUCE, BENCH_REDUCES},
    {"reduce", BENCH_REDUCE, BENCH_REDUCES | BENCH_TO_ROOT},
    {"reduce_scatter", BENCH_REDUCE_SCATTER, BENCH_REDUCES | BENCH_IN_BLOCKS},
    {"all_gather", BENCH_ALL_GATHER, BENCH_OUT_BLOCKS},
    {"gather", BENCH_GATHER, BENCH_OUT_BLOCKS | BENCH_TO_ROOT},
    {"scatter", BENCH_SCATTER, BENCH_IN_BLOCKS | BENCH_FROM_ROOT},
    {"all_to_all", BENCH_ALL_TO_ALL, BENCH_IN_BLOCKS | BENCH_OUT_BLOCKS},
    {"reduce_scatter_v", BENCH_REDUCE_SCATTER, BENCH_REDUCES | BENCH_IN_BLOCKS | BENCH_UNEVEN},
    {"all_gather_v", BENCH_ALL_GATHER, BENCH_OUT_BLOCKS | BENCH_UNEVEN},
    {"gather_v", BENCH_GATHER, BENCH_OUT_BLOCKS | BENCH_TO_ROOT | BENCH_UNEVEN},
    {"scatter_v", BENCH_SCATTER, BENCH_IN_BLOCKS | BENCH_FROM_ROOT | BENCH_UNEVEN},
    {"all_to_all_v", BENCH_ALL_TO_ALL, BENCH_IN_BLOCKS | BENCH_OUT_BLOCKS | BENCH_UNEVEN},
};

bool bench_is_spelling(const char *typed, const char *name) {
    for (; *name; typed++, name++) {
        if (*typed != *name && !(*typed == '-' && *name == '_'))
            return false;
    }
    return !*typed;
}

const bench_operation *bench_find_operation(const char *name) {
    for (int i = 0; i < BENCH_OPERATION_COUNT; i++) {
        if (bench_is_spelling(name, bench_operations[i].name))
            return &bench_operations[i];
    }
    return NULL;
}

double bench_bus_factor(const bench_operation *operation, int ranks) {
    double foreign_share = (double)(ranks - 1) / ranks;
    if (operation->kind == BENCH_ALL_REDUCE)
        return 2 * foreign_share;
    return operation->traits & (BENCH_IN_BLOCKS | BENCH_OUT_BLOCKS) ? foreign_share : 1;
}
