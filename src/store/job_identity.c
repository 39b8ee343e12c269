#include "store/job_identity.h"

#include "base/fork.h"
#include "base/hash.h"
#include "base/text.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static uint64_t hash_text(uint64_t hash, const char *text) {
    return text ? mu_hash_bytes(hash, text, strlen(text)) : hash;
}

static uint64_t hash_variable(uint64_t hash, const char *variable) {
    return hash_text(hash, getenv(variable));
}

static void set_first_host(mu_job_identity *identity, const char *start, size_t length) {
    snprintf(identity->first_host, sizeof identity->first_host, "%.*s", (int)length, start);
}

/* mpirun's own address reads "1977679872.0;tcp://10.0.0.1,10.1.0.1:42175;tcp6://[fd00::2]:42629".
 * Open MPI 5 no longer passes it on. */
void mu_identify_open_mpi_job(mu_job_identity *identity) {
    const char *uri = getenv("OMPI_MCA_orte_hnp_uri");
    const char *v4 = uri ? strstr(uri, "tcp://") : NULL;
    const char *v6 = uri ? strstr(uri, "tcp6://[") : NULL;
    identity->job = hash_text(hash_variable(0, "PMIX_NAMESPACE"), uri);
    if (v4) {
        v4 += strlen("tcp://");
        set_first_host(identity, v4, strcspn(v4, ",:"));
    } else if (v6) {
        v6 += strlen("tcp6://[");
        set_first_host(identity, v6, strcspn(v6, ",]"));
    }
}

/* The process that made the socket pair behind PMI_FD: the launcher's proxy on this machine. */
static pid_t find_hydra_proxy(void) {
    const char *variable = getenv("PMI_FD");
    int64_t fd = -1;
    struct ucred peer = {0};
    if (variable && mu_text_to_integer(variable, 0, INT_MAX, &fd))
        getsockopt((int)fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.pid;
}

/* Gives the argument that follows `option` in a process's command line, or NULL. */
static const char *find_argument(pid_t pid, const char *option, char *storage, size_t capacity) {
    snprintf(storage, capacity, "/proc/%d/cmdline", pid);
    int fd = open(storage, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, storage, capacity - 1);
    mu_fd_close(&fd);
    storage[MU_MAX(length, 0)] = '\0';
    for (const char *at = storage; at < storage + length; at += strlen(at) + 1) {
        if (strcmp(at, option) == 0 && at + strlen(at) + 1 < storage + length)
            return at + strlen(at) + 1;
    }
    return NULL;
}

/* Every proxy of a job is told where mpirun listens. A wrapper that closes descriptors hides
 * PMI_FD, but not the proxy if that is the parent. */
void mu_identify_mpich_job(mu_job_identity *identity) {
    const pid_t candidates[] = {find_hydra_proxy(), getppid()};
    for (size_t i = 0; i < MU_LENGTH(candidates); i++) {
        char storage[4096];
        const char *control =
            find_argument(candidates[i], "--control-port", storage, sizeof storage);
        const char *colon = control ? strrchr(control, ':') : NULL;
        if (colon) {
            identity->job = hash_text(0, control);
            set_first_host(identity, control, (size_t)(colon - control));
            return;
        }
    }
}

/* The first of a list such as "gpu[07-09,12]-ib,login1" is "gpu07-ib". */
static void take_first_node(const char *list, mu_job_identity *identity) {
    mu_text host = MU_TEXT(identity->first_host);
    while (*list && *list != ',') {
        bool is_range = *list == '[';
        list += is_range;
        size_t length = strcspn(list, is_range ? "-,]" : "[,");
        mu_text_add(&host, "%.*s", (int)length, list);
        list += is_range ? strcspn(list, "]") : length;
        list += is_range && *list;
    }
}

void mu_identify_slurm_job(mu_job_identity *identity) {
    const char *nodes = getenv("SLURM_STEP_NODELIST");
    if (!getenv("SLURM_JOB_ID"))
        return;
    identity->job = hash_variable(hash_variable(0, "SLURM_JOB_ID"), "SLURM_STEP_ID");
    if (nodes)
        take_first_node(nodes, identity);
}
