#include "commands.h"

#include "bench/launch.h"
#include "bench/suite.h"

int cli_bench(int argc, char **argv) {
    static const char program[] = "muster bench";
    bench_options options;
    int exit_status = 0;
    if (!bench_read_arguments(&options, &bench_muster, program, argc, argv, &exit_status))
        return exit_status;
    if (options.ranks && !bench_was_launched())
        return bench_launch(options.ranks, options.share_gpu, argc, argv);
    return bench_run_suite(&bench_muster, &options, program);
}
