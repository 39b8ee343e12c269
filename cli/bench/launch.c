#include "bench/launch.h"

#include "commands.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Not a MUSTER_ name: those are the library's settings. */
#define LAUNCHED_VARIABLE "_MUSTER_LAUNCHED"

enum { MOST_LAUNCHER_WORDS = 7 };

bool bench_was_launched(void) {
    return getenv(LAUNCHED_VARIABLE) != NULL;
}

int bench_launch(int ranks, bool share_gpu, int argc, char **argv) {
    char program[PATH_MAX] = "";
    char count[16];
    snprintf(count, sizeof count, "%d", ranks);
    char **words = calloc(MOST_LAUNCHER_WORDS + argc + 1, sizeof *words);
    if (!words || readlink("/proc/self/exe", program, sizeof program - 1) < 0 ||
        setenv(LAUNCHED_VARIABLE, "1", 1)) {
        fprintf(stderr, "muster %s: cannot start the ranks: %s\n", argv[0], strerror(errno));
        free(words);
        return EXIT_FAILURE;
    }
    int length = 0;
    words[length++] = "run";
    words[length++] = "-n";
    words[length++] = count;
    words[length++] = "--bind";
    if (share_gpu)
        words[length++] = "--share-gpu";
    words[length++] = "--";
    words[length++] = program;
    memcpy(words + length, argv, argc * sizeof *argv);
    int status = cli_run(length + argc, words);
    free(words);
    return status;
}
