#include "peer.h"

#include "bench/cuda.h"
#include "bench/suite.h"
#include "commands.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int peer_main(const bench_library *library, int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "scenario"))
        return peer_scenario(library, argv[0], argc - 2, argv + 2);
    bench_options options;
    int exit_status = 0;
    if (!bench_read_arguments(&options, library, argv[0], argc, argv, &exit_status))
        return exit_status;
    if (options.ranks) {
        fprintf(stderr, "%s: only `muster bench` takes -n; use a launcher\n", argv[0]);
        return CLI_EXIT_USAGE;
    }
    return bench_run_suite(library, &options, argv[0]);
}

bench_status peer_pass_on(bench_job *job, const bench_job *meeting, bench_status status) {
    return status == BENCH_OK ? status : bench_error(job, BENCH_FAILED, "%s", meeting->error);
}

bool peer_is_maximum(const bench_call *call) {
    return call->kind == BENCH_ALL_REDUCE && call->in == call->out && call->dtype == MUSTER_F64 &&
           call->op == MUSTER_MAX && call->count <= BENCH_MOST_MAXIMA;
}

bench_status peer_meet(bench_job *job, bench_job *meeting) {
    *meeting = (bench_job){.library = &bench_muster, .name = job->name, .device = "cpu"};
    meeting->timeout_ms = job->timeout_ms;
    bench_status status = bench_muster.open(meeting);
    job->rank = meeting->rank;
    job->size = meeting->size;
    return peer_pass_on(job, meeting, status);
}

bench_status peer_share(bench_job *job, bench_job *meeting, void *data, size_t bytes, int root) {
    bench_call call = {.kind = BENCH_BROADCAST, .out = data, .count = bytes, .peer = root};
    call.dtype = MUSTER_U8;
    return peer_pass_on(job, meeting, bench_muster.call(meeting, &call));
}

bench_status peer_open_gpu(bench_job *job) {
    const char *colon = strchr(job->device, ':');
    const char *local_rank = getenv("LOCAL_RANK");
    int devices = 0;
    BENCH_TRY(bench_cuda_device_count(job, &devices));
    if (devices == 0)
        return bench_error(job, BENCH_FAILED, "there is no GPU");
    if (colon)
        return bench_cuda_open(job, (int)strtol(colon + 1, NULL, 10));
    return bench_cuda_open(job, (local_rank ? (int)strtol(local_rank, NULL, 10) : 0) % devices);
}
