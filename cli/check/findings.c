#include "check/check.h"

#include "common/text.h"

#include <stdarg.h>
#include <stdio.h>

static const char *const cures[] = {
    [MUSTER_ERR_INVALID] = "correct the setting or the launcher's variable that is named above",
    [MUSTER_ERR_UNSUPPORTED] = "install or upgrade what is named above, on every machine",
    [MUSTER_ERR_MISMATCH] = "give all ranks the same build of muster, settings and arguments",
    [MUSTER_ERR_TIMEOUT] = "see that every rank was started and that no firewall stands between "
                           "the machines; allow a slow start with --timeout-ms",
    [MUSTER_ERR_PEER_LOST] = "read the output of the rank that is named above, and its machine's "
                             "kernel log for a kill for want of memory",
    [MUSTER_ERR_ABORTED] = "see the problem that the rank named above reports",
    [MUSTER_ERR_RENDEZVOUS] = "give all ranks the same MASTER_ADDR and MASTER_PORT: an address of "
                              "rank 0's machine that all can reach, and a free port",
    [MUSTER_ERR_DEVICE] = "run again with NCCL_DEBUG=WARN; give each rank a GPU of its own, and "
                          "name the network interface in NCCL_SOCKET_IFNAME",
    [MUSTER_ERR_SYSTEM] = "supply what is named above; for memory, open files or threads, "
                          "raise the limit that `ulimit -a` shows",
};

static void print_line(const char *topic, const char *text) {
    printf("%-10s ", topic);
    cli_print_plain(stdout, text);
    putchar('\n');
}

void check_say(const check *c, const char *topic, const char *format, ...) {
    if (c->host.rank != 0)
        return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_line(topic, text);
    fflush(stdout);
}

static void print_own_line(const check *c, const char *topic, const char *text) {
    char line[2048];
    snprintf(line, sizeof line, "on rank %d: %s", c->host.rank, text);
    print_line(topic, c->host.size > 0 ? line : text);
}

void check_say_as_rank(const check *c, const char *topic, const char *text) {
    print_own_line(c, topic, text);
    fflush(stdout);
}

void check_problem(check *c, const char *what, const char *cure) {
    print_own_line(c, "PROBLEM", what);
    print_line("cure", cure);
    fflush(stdout);
    c->problems++;
}

void check_failure(check *c, const bench_job *job, bench_status status) {
    const char *cure = job->code < sizeof cures / sizeof cures[0] ? cures[job->code] : NULL;
    if (status == BENCH_WRONG)
        cure = "do not use these machines until their memory and network have been tested";
    check_problem(c, job->error, cure ? cure : "run again with MUSTER_LOG=debug for more");
}
