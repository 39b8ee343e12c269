/* The simulator as a command. */
#include "base/clock.h"
#include "base/text.h"
#include "sim/sim.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_REPORTS = 10, MOST_MEASURED_RANKS = 1000000 };

static int usage(void) {
    fputs("usage: simulate schedules COUNT [FIRST_SEED]   on all cores\n"
          "       simulate replay SEED                    and print what happens\n"
          "       simulate measure RANKS\n",
          stderr);
    return 2;
}

static int run_share(int64_t first, int64_t end, int64_t stride) {
    int breaches = 0;
    for (int64_t seed = first; seed < end && breaches < MOST_REPORTS; seed += stride) {
        sim_result result = sim_run(seed);
        if (result.breach)
            printf("seed %" PRId64 ": %s\n", seed, result.text);
        breaches += result.breach != SIM_CLEAN;
        fflush(stdout);
    }
    return breaches > 0;
}

static int run_schedules(int64_t count, int64_t first) {
    int64_t started = mu_now();
    long cores = MU_MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
    bool failed = false;
    for (long core = 0; core < cores; core++) {
        pid_t child = fork();
        if (child == 0)
            _exit(run_share(first + core, first + count, cores));
        failed |= child < 0;
    }
    for (int status = 0; wait(&status) > 0;)
        failed |= status != 0;
    printf("%" PRId64 " schedules from seed %" PRId64 " on %ld cores in %.1f s: %s\n", count, first,
           cores, (double)(mu_now() - started) / MU_SECOND, failed ? "FAILED" : "clean");
    return failed;
}

static int report(sim_result result) {
    puts(result.breach ? result.text : "clean");
    return result.breach != SIM_CLEAN;
}

static void print_phase(const char *name, sim_phase phase) {
    printf("%-20s %12.2f %12.0f %12" PRIu64 "\n", name, (double)phase.duration_ns / MU_MS,
           phase.mean_notes, phase.most_notes);
}

static int measure(int ranks) {
    sim_figures figures = sim_measure(ranks);
    printf("%-20s %12s %12s %12s\n", "", "virtual ms", "notes a rank", "at most");
    print_phase("form", figures.form);
    print_phase("name a dead rank", figures.name_dead);
    print_phase("shrink and form", figures.shrink);
    print_phase("name a frozen rank", figures.name_frozen);
    return report(figures.result);
}

int main(int argc, char **argv) {
    int64_t number = 0;
    int64_t first = 1;
    if (argc < 3 || argc > 4 || !mu_text_to_integer(argv[2], 1, INT64_MAX / 4, &number) ||
        (argc == 4 && !mu_text_to_integer(argv[3], 1, INT64_MAX / 4, &first)))
        return usage();
    if (!strcmp(argv[1], "schedules"))
        return run_schedules(number, first);
    if (!strcmp(argv[1], "measure") && number >= 4 && number <= MOST_MEASURED_RANKS)
        return measure((int)number);
    sim_traces = true;
    return strcmp(argv[1], "replay") ? usage() : report(sim_run(number));
}
