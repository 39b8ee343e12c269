/* How a command that is given -n starts its own ranks. */
#ifndef CLI_BENCH_LAUNCH_H
#define CLI_BENCH_LAUNCH_H

#include <stdbool.h>

/* True in the ranks that bench_launch started. They are given -n too, and must not act on it. */
bool bench_was_launched(void);
/* Runs this command again, with the same arguments, on ranks that are bound to cores. Returns the
 * job's exit status. */
int bench_launch(int ranks, bool share_gpu, int argc, char **argv);

#endif
