/* The subcommands of `muster`. Each takes its own name as argv[0] and returns the exit status. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

enum { CLI_EXIT_USAGE = 2 };

int cli_run(int argc, char **argv);
int cli_bench(int argc, char **argv);
int cli_check(int argc, char **argv);
int cli_status(int argc, char **argv);
int cli_trace(int argc, char **argv);

#endif
