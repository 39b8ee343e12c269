/* MPI's and Slurm's launchers name no store. These work out, from what every rank can see and
 * without talking to the launcher, which job this is and which machine it starts on. The launchers'
 * own protocols (PMI, PMIx) stay untouched, for a program that also calls MPI_Init. */
#ifndef MU_STORE_JOB_IDENTITY_H
#define MU_STORE_JOB_IDENTITY_H

#include "base/settings.h"

typedef struct mu_job_identity {
    uint64_t job;                      /* 0: unknown */
    char first_host[MU_WORD_CAPACITY]; /* empty: unknown */
} mu_job_identity;

void mu_identify_open_mpi_job(mu_job_identity *identity);
void mu_identify_mpich_job(mu_job_identity *identity);
void mu_identify_slurm_job(mu_job_identity *identity);

#endif
