#include "support/job.h"

#include "base/clock.h"
#include "base/socket.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct board {
    int size;
    _Atomic pid_t pids[JOB_MOST_RANKS];
    _Atomic bool victims[JOB_MOST_RANKS];
    _Atomic int syncs[JOB_MOST_RANKS];
    _Alignas(max_align_t) char shared[JOB_SHARED_BYTES];
} board;

static board *job;
static int own_rank;

static void set_number(const char *variable, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(variable, text, 1);
}

/* Bound but not listening: rank 0 can bind the port too, and nobody else is handed it. */
static int reserve_port(int *port) {
    mu_address address = mu_address_loopback();
    int on = 1;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
    CHECK(!bind(fd, &address.any, sizeof address.v4) && mu_tcp_local_address(fd, &address));
    *port = mu_address_port(&address);
    return fd;
}

static _Noreturn void be_rank(int rank, int port, void (*body)(int)) {
    int per_host = (int)test_knob("TEST_RANKS_PER_HOST", 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    own_rank = rank;
    set_number("RANK", rank);
    set_number("LOCAL_RANK", rank);
    set_number("WORLD_SIZE", job->size);
    set_number("MASTER_PORT", port);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    if (per_host > 0)
        set_number("MUSTER_HOST_ID", rank / per_host);
    body(rank);
    exit(EXIT_SUCCESS);
}

/* Returns whether the rank has ended. */
static bool reap(int rank, int flags) {
    int status = 0;
    if (waitpid(job->pids[rank], &status, flags) == 0)
        return false;
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (status != 0 && !(killed && job->victims[rank]))
        FAIL("rank %d ended with %s %d", rank, WIFSIGNALED(status) ? "signal" : "status",
             WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
    return true;
}

static void await_ranks(void) {
    bool ended[JOB_MOST_RANKS] = {false};
    for (bool running = true; running; test_sleep_ms(2)) {
        running = false;
        for (int rank = 0; rank < job->size; rank++) {
            ended[rank] = ended[rank] || reap(rank, WNOHANG);
            running |= !ended[rank] && !job->victims[rank];
        }
    }
    for (int rank = 0; rank < job->size; rank++) {
        if (!ended[rank]) {
            kill(job->pids[rank], SIGKILL);
            reap(rank, 0);
        }
    }
}

void job_run(int size, void (*body)(int rank)) {
    if (job)
        munmap(job, sizeof *job);
    job = mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(job != MAP_FAILED && size <= JOB_MOST_RANKS);
    job->size = size;
    int port = 0;
    int reservation = reserve_port(&port);
    fflush(NULL);
    for (int rank = 0; rank < size; rank++) {
        pid_t pid = fork();
        CHECK(pid >= 0);
        if (pid == 0) {
            close(reservation);
            be_rank(rank, port, body);
        }
        job->pids[rank] = pid;
    }
    await_ranks();
    close(reservation);
}

int job_size(void) {
    return job->size;
}

pid_t job_pid(int rank) {
    while (!job->pids[rank])
        test_sleep_ms(1);
    return job->pids[rank];
}

void *job_shared(void) {
    return job->shared;
}

void job_sync(void) {
    int reached = ++job->syncs[own_rank];
    for (int rank = 0; rank < job->size; rank++) {
        while (job->syncs[rank] < reached && !job->victims[rank])
            mu_sleep_until(mu_now() + 200 * MU_US);
    }
}

void job_mark_victim(int rank) {
    job->victims[rank] = true;
}

void job_raise(int signal_number) {
    job_mark_victim(own_rank);
    kill(getpid(), signal_number);
}
