#include "run/suspect.h"

#include "run/system.h"

#include <muster.h>
#include <string.h>
#include <unistd.h>

enum {
    /* The news should reach the other ranks first, so that their errors say "frozen", not "died".
     */
    FIRST_EXAMINATION_MS = 250,
    NEXT_EXAMINATION_MS = 500,
    /* The report can overtake the news that tells the suspect itself. */
    TIMES_TO_CLEAR = 5,
};

typedef struct evidence {
    pid_t pid;
    bool is_put_out;
    bool has_healthy_peer;
} evidence;

static void weigh(const muster_rank_report *report, void *arg) {
    evidence *seen = arg;
    bool is_lost = strcmp(report->state, "lost") == 0;
    if (report->pid == seen->pid && run_is_this_host(report->host))
        seen->is_put_out |= is_lost;
    else
        seen->has_healthy_peer |=
            !*report->error && !is_lost && strcmp(report->state, "closed") != 0;
}

/* This takes seconds if the process does not answer, which is why a child does it. */
static run_finding examine(pid_t pid) {
    evidence seen = {.pid = pid};
    if (muster_inspect(pid, weigh, &seen) == MUSTER_ERR_TIMEOUT)
        return RUN_FROZEN;
    if (!seen.is_put_out)
        return RUN_NOT_PUT_OUT;
    return seen.has_healthy_peer ? RUN_WORKS_ON : RUN_HUNG;
}

static void record(run_suspect *suspect, run_finding finding) {
    /* If it freezes while it has a healthy group, that group decides, and will report it anew. */
    bool is_new_freeze = finding == RUN_FROZEN && suspect->finding == RUN_WORKS_ON;
    if (is_new_freeze ||
        (finding == RUN_NOT_PUT_OUT && ++suspect->times_cleared == TIMES_TO_CLEAR)) {
        *suspect = (run_suspect){0};
        return;
    }
    suspect->finding = finding;
    suspect->found_at = run_now_ms();
    suspect->examine_at = suspect->found_at + NEXT_EXAMINATION_MS;
    if (finding != RUN_HUNG && finding != RUN_FROZEN)
        suspect->put_out_at = 0;
    else if (suspect->put_out_at == 0)
        suspect->put_out_at = suspect->found_at;
}

void run_suspect_accuse(run_suspect *suspect, pid_t pid) {
    *suspect = (run_suspect){.pid = pid, .examine_at = run_now_ms() + FIRST_EXAMINATION_MS};
}

void run_suspect_tick(run_suspect *suspect) {
    if (suspect->pid == 0 || suspect->examiner != 0 || run_now_ms() < suspect->examine_at)
        return;
    run_process process = run_read_process(suspect->pid);
    if (process.state == 'T' || process.state == 't') {
        record(suspect, RUN_FROZEN);
        return;
    }
    pid_t examiner = fork();
    if (examiner == 0)
        _exit(examine(suspect->pid));
    suspect->examiner = examiner > 0 ? examiner : 0;
}

void run_suspect_on_examiner_end(run_suspect *suspect, int status) {
    suspect->examiner = 0;
    record(suspect, status >= 0 && status <= RUN_FROZEN ? (run_finding)status : RUN_NOT_PUT_OUT);
}
