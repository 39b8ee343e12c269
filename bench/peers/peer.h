/* What the programs that compare.py runs have in common. Each is one library behind the measuring
 * core of `muster bench`, takes that command's arguments, and can also play the scenarios. */
#ifndef BENCH_PEERS_PEER_H
#define BENCH_PEERS_PEER_H

#include "bench/library.h"

extern const bench_library bench_nccl;

int peer_main(const bench_library *library, int argc, char **argv);
/* Runs `scenario NAME DEVICE [ARGUMENT]`; argv[0] is NAME. */
int peer_scenario(const bench_library *library, const char *program, int argc, char **argv);

/* Opens the launcher's CPU group as `meeting`, for a library that has no rendezvous of its own, and
 * gives `job` its rank and size. */
bench_status peer_meet(bench_job *job, bench_job *meeting);
/* Makes a failure of the meeting the job's. */
bench_status peer_pass_on(bench_job *job, const bench_job *meeting, bench_status status);
/* Whether the call is like bench_maximum's, the one collective that the measuring core needs. */
bool peer_is_maximum(const bench_call *call);
/* Gives all ranks the root's bytes. */
bench_status peer_share(bench_job *job, bench_job *meeting, void *data, size_t bytes, int root);
/* Opens the GPU that muster would choose for the job's device. */
bench_status peer_open_gpu(bench_job *job);

#endif
