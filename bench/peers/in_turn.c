/* Several libraries, one after another in the same processes:
 *
 *   bench_in_turn LIBRARY ARGUMENTS [+ LIBRARY ARGUMENTS]...
 *
 * LIBRARY is muster, nccl, or copy: the driver's own device-to-device copy, which rank 0 times
 * alone as the all_gather of one rank. */
#include "peer.h"

#include "bench/cuda.h"
#include "commands.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bench_status open_alone(bench_job *job) {
    job->size = 1;
    return peer_open_gpu(job);
}

static bench_status copy(bench_job *job, const bench_call *call) {
    size_t bytes = call->count * muster_dtype_size(call->dtype);
    return call->in == call->out ? BENCH_OK : bench_cuda_copy(job, call->out, call->in, bytes);
}

static void close_alone(bench_job *job, bool failed) {
    (void)job, (void)failed;
}

static const bench_library plain_copy = {.name = "copy",
                                         .styles = {"plain"},
                                         .open = open_alone,
                                         .call = copy,
                                         .finish = bench_cuda_wait,
                                         .close = close_alone};

static int run_part(int count, char **words) {
    const bench_library *libraries[] = {&bench_muster, &bench_nccl, &plain_copy, NULL};
    const char *rank = getenv("RANK");
    for (const bench_library **library = libraries; *library && count > 0; library++) {
        if (strcmp((*library)->name, words[0]) != 0)
            continue;
        bool sits_out = *library == &plain_copy && rank && strcmp(rank, "0") != 0;
        return sits_out ? EXIT_SUCCESS : peer_main(*library, count, words);
    }
    fprintf(stderr, "bench_in_turn: each part starts with muster, nccl or copy\n");
    return CLI_EXIT_USAGE;
}

int main(int argc, char **argv) {
    int status = EXIT_SUCCESS;
    for (int first = 1, end = 1; end <= argc && status == EXIT_SUCCESS; end++) {
        if (end < argc && strcmp(argv[end], "+") != 0)
            continue;
        argv[end] = NULL;
        status = run_part(end - first, argv + first);
        first = end + 1;
    }
    return status;
}
