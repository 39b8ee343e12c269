#include "commands.h"

#include <muster.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", cli_run, "start a job's ranks"},
    {"check", cli_check, "test this machine or cluster, and say how to cure what is wrong"},
    {"bench", cli_bench, "time transfers and collectives, with verified data"},
    {"status", cli_status, "show what each rank of a live job is doing"},
    {"trace", cli_trace, "merge flight recorder dumps into one timeline"},
};
enum { COMMAND_COUNT = sizeof commands / sizeof commands[0] };

static void print_usage(FILE *to) {
    fputs("usage: muster COMMAND [ARGUMENTS]\n       muster --version\n\n", to);
    for (int i = 0; i < COMMAND_COUNT; i++)
        fprintf(to, "  %-8s%s\n", commands[i].name, commands[i].summary);
    fputs("\n`muster COMMAND --help` tells more.\n", to);
}

int main(int argc, char **argv) {
    const char *word = argc > 1 ? argv[1] : "";
    for (int i = 0; i < COMMAND_COUNT; i++) {
        if (!strcmp(word, commands[i].name))
            return commands[i].run(argc - 1, argv + 1);
    }
    if (!strcmp(word, "--version")) {
        printf("muster %s\n", muster_version());
        return 0;
    }
    if (!strcmp(word, "--help") || !strcmp(word, "-h") || !strcmp(word, "help")) {
        print_usage(stdout);
        return 0;
    }
    if (argc > 1)
        fprintf(stderr, "muster: there is no command '%s'\n", word);
    print_usage(stderr);
    return CLI_EXIT_USAGE;
}
