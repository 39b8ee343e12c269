/* Runs the muster command as a user does. */
#ifndef TESTS_BENCH_COMMAND_H
#define TESTS_BENCH_COMMAND_H

#include "support/test.h"

/* Runs a shell line in which `muster` is this build's, with the stand-ins for CUDA and NCCL. Fails
 * the test unless it exits with `status`. Returns stdout and stderr, valid until the next call. */
const char *run_command(int status, const char *line);
int count_pieces(const char *text, const char *piece);

#endif
