/* Kills the ranks that the job has put out and that do not end by themselves. */
#ifndef CLI_RUN_EVICTION_H
#define CLI_RUN_EVICTION_H

#include "run/job.h"

/* Takes the reports of this machine's ranks and of the other launchers. */
void run_eviction_take_reports(run_job *job);
/* Does that and whatever else is due. Gives whether a rank is still a suspect. */
bool run_eviction_tick(run_job *job);
/* After the job was suspended, what was found meanwhile means nothing. */
void run_eviction_restart(run_job *job);

#endif
