/* muster_inspect: finds the ranks on this machine by their sockets, and asks them. */
#include "base/buffer.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/fork.h"
#include "health/inspect.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A frozen rank never answers, and then another of its group is asked. */
#define TIME_TO_ANSWER (3 * MU_SECOND)
#define TERMINATE(array) ((array)[sizeof(array) - 1] = '\0')

typedef struct survey {
    void (*visit)(const muster_rank_report *, void *);
    void *arg;
    mu_buffer seen; /* group ids */
    int silent_pid;
} survey;

static bool is_new(survey *self, uint64_t id) {
    for (size_t at = 0; at < self->seen.length; at += sizeof id) {
        if (memcmp(self->seen.data + at, &id, sizeof id) == 0)
            return false;
    }
    mu_buffer_append(&self->seen, &id, sizeof id);
    return true;
}

static void visit_ranks(survey *self, int file, off_t start, mu_inspected_group group) {
    mu_inspected_rank rank;
    TERMINATE(group.name);
    TERMINATE(group.description);
    TERMINATE(group.error);
    for (int index = 0; index < group.size; index++) {
        off_t at = start + (off_t)(index * sizeof rank);
        if (pread(file, &rank, sizeof rank, at) != sizeof rank)
            return;
        TERMINATE(rank.host);
        TERMINATE(rank.state);
        TERMINATE(rank.operation);
        TERMINATE(rank.waits_for);
        muster_rank_report report = {.group = group.name,
                                     .group_id = group.id,
                                     .rank = index,
                                     .world_size = (int)group.size,
                                     .host = rank.host,
                                     .pid = rank.pid,
                                     .state = rank.state,
                                     .operation = rank.operation,
                                     .elapsed_ms = rank.elapsed_ms,
                                     .waits_for = rank.waits_for,
                                     .error = group.error,
                                     .description = group.description,
                                     .job_rank = rank.job_rank,
                                     .collectives = rank.collectives,
                                     .transfers = rank.counts.transfers,
                                     .bytes = rank.counts.bytes,
                                     .failures = rank.counts.failures,
                                     .lateness = rank.lateness};
        self->visit(&report, self->arg);
    }
}

static void visit_reports(survey *self, int file) {
    mu_inspected_group group;
    for (off_t at = 0; pread(file, &group, sizeof group, at) == sizeof group && group.size > 0 &&
                       group.size <= INT32_MAX;
         at += (off_t)(sizeof group + group.size * sizeof(mu_inspected_rank))) {
        if (is_new(self, group.id))
            visit_ranks(self, file, at + (off_t)sizeof group, group);
    }
}

typedef struct question {
    int fd;
    int pid;
} question;

/* A line of /proc/net/unix is a listener's if its flags say so; accepted sockets share the name. */
static void ask_if_a_rank(char *line, int wanted_pid, mu_buffer *questions) {
    char *name = strstr(line, " @" MU_INSPECT_PREFIX);
    if (!name || !strstr(line, " 00010000 "))
        return;
    name += strlen(" @");
    name[strcspn(name, "\n")] = '\0';
    question asked = {.pid = (int)strtol(name + strlen(MU_INSPECT_PREFIX), NULL, 10)};
    if ((wanted_pid != 0 && asked.pid != wanted_pid) || !mu_buffer_reserve(questions, sizeof asked))
        return;
    asked.fd = mu_unix_connect(name);
    if (asked.fd >= 0 && mu_unix_peer_is_this_user(asked.fd))
        mu_buffer_append(questions, &asked, sizeof asked);
    else
        mu_fd_close(&asked.fd);
}

static void collect(survey *self, question *asked, int64_t deadline) {
    int file = -1;
    if (mu_socket_wait(asked->fd, POLLIN, deadline, -1))
        file = mu_unix_receive_fd(asked->fd);
    else
        self->silent_pid = asked->pid;
    if (file >= 0)
        visit_reports(self, file);
    mu_fd_close(&file);
    mu_fd_close(&asked->fd);
}

static muster_status judge(const survey *self, const mu_buffer *questions, int pid) {
    if (self->seen.failed || questions->failed)
        return mu_out_of_memory();
    if (self->seen.length == 0 && self->silent_pid != 0)
        return mu_error(MUSTER_ERR_TIMEOUT,
                        "process %d does not answer, so it is frozen; ask another of its job",
                        self->silent_pid);
    if (self->seen.length == 0 && pid != 0)
        return mu_error(MUSTER_ERR_INVALID, "process %d has no open group, or is another user's",
                        pid);
    return MUSTER_OK;
}

muster_status muster_inspect(int pid, void (*visit)(const muster_rank_report *, void *),
                             void *arg) {
    survey self = {.visit = visit, .arg = arg};
    mu_buffer questions = {0};
    char line[512];
    if (!visit || pid < 0)
        return mu_error(MUSTER_ERR_INVALID,
                        "inspect needs a visitor, and a pid that is not negative");
    FILE *sockets = fopen("/proc/thread-self/net/unix", "re");
    if (!sockets)
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot list this machine's sockets");
    while (fgets(line, sizeof line, sockets))
        ask_if_a_rank(line, pid, &questions);
    fclose(sockets);
    int64_t deadline = mu_now() + TIME_TO_ANSWER;
    for (size_t at = 0; at < questions.length; at += sizeof(question))
        collect(&self, (question *)(void *)(questions.data + at), deadline);
    muster_status status = judge(&self, &questions, pid);
    mu_buffer_free(&questions);
    mu_buffer_free(&self.seen);
    return status;
}
