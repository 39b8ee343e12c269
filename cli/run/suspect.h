/* A process of this machine that some rank has reported as put out of a group.
 *
 * A report proves nothing: a rank that is cut off accuses healthy ones, and a rank may be left out
 * of one group and work on in others. So the launcher examines the process itself, again and again
 * until it has ended or is cleared. */
#ifndef CLI_RUN_SUSPECT_H
#define CLI_RUN_SUSPECT_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef enum run_finding {
    RUN_NOT_PUT_OUT,
    RUN_WORKS_ON, /* it is put out of one group, but shares a healthy one with other ranks */
    RUN_HUNG,     /* it is put out and has no healthy group, but does not close the broken one */
    RUN_FROZEN,   /* it is stopped, or does not answer */
} run_finding;

typedef struct run_suspect {
    pid_t pid;      /* 0: there is no suspect */
    pid_t examiner; /* the child that is asking it, or 0 */
    int64_t examine_at;
    int times_cleared;
    run_finding finding; /* the latest */
    int64_t found_at;    /* by the examination that ended last */
    int64_t put_out_at;  /* since when it has been found hung or frozen; 0: it has not */
} run_suspect;

/* Starts afresh, and forgets what was found so far. */
void run_suspect_accuse(run_suspect *suspect, pid_t pid);
/* Starts an examination if one is due. */
void run_suspect_tick(run_suspect *suspect);
/* `status` is the examiner's exit status, or -1 if it was killed. */
void run_suspect_on_examiner_end(run_suspect *suspect, int status);

#endif
