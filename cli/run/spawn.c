#include "run/spawn.h"

#include "run/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

/* As shells have them. */
enum { EXIT_CANNOT_EXECUTE = 126, EXIT_NOT_FOUND = 127 };

bool run_spawner_open(run_spawner *spawner, const run_options *options, const run_cluster *cluster,
                      const sigset_t *signal_mask) {
    spawner->options = options;
    spawner->cluster = cluster;
    spawner->signal_mask = *signal_mask;
    spawner->exec_failures = mmap(NULL, run_count_processes(options) * sizeof(int),
                                  PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (spawner->exec_failures == MAP_FAILED || getrlimit(RLIMIT_NOFILE, &spawner->descriptors))
        return run_say("cannot prepare to start the ranks: %m");
    rlim_t most = spawner->descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most});
    return run_reports_open(&spawner->reports) &&
           (!options->bind || run_cores_read(&spawner->cores)) &&
           (!options->label || run_relay_start(&spawner->relay));
}

/* ---- In the child ---- */

static bool set_text(const char *variable, const char *value) {
    return setenv(variable, value, 1) == 0;
}

static bool set_default(const char *variable, const char *value) {
    return setenv(variable, value, 0) == 0;
}

static bool set_number(const char *variable, int value) {
    char digits[16];
    snprintf(digits, sizeof digits, "%d", value);
    return set_text(variable, digits);
}

static bool set_torchrun_variables(const run_spawner *spawner, int local_rank) {
    const run_options *options = spawner->options;
    const run_cluster *cluster = spawner->cluster;
    int rank = run_cluster_rank(cluster, local_rank);
    return set_number("RANK", rank) && set_number("WORLD_SIZE", cluster->world_size) &&
           set_number("LOCAL_RANK", local_rank) && set_number("LOCAL_WORLD_SIZE", options->ranks) &&
           set_number("GROUP_RANK", options->node_rank) &&
           set_number("GROUP_WORLD_SIZE", options->nodes) && set_text("ROLE_NAME", "default") &&
           set_number("ROLE_RANK", rank) && set_number("ROLE_WORLD_SIZE", cluster->world_size) &&
           set_text("MASTER_ADDR", cluster->host) && set_number("MASTER_PORT", cluster->port) &&
           set_text("TORCHELASTIC_USE_AGENT_STORE", "True") &&
           set_text("TORCHELASTIC_RUN_ID", "muster") &&
           set_number("TORCHELASTIC_RESTART_COUNT", 0) &&
           set_number("TORCHELASTIC_MAX_RESTARTS", 0) &&
           (options->ranks == 1 || set_default("OMP_NUM_THREADS", "1"));
}

/* NCCL refuses two ranks on one GPU unless it takes them for different machines, between which it
 * then uses sockets. */
static bool set_gpu_sharing(const run_spawner *spawner, int local_rank) {
    char host[32];
    snprintf(host, sizeof host, "muster-rank-%d", run_cluster_rank(spawner->cluster, local_rank));
    return set_text("NCCL_HOSTID", host) && set_default("NCCL_IB_DISABLE", "1") &&
           set_default("NCCL_RAS_ENABLE", "0") &&
           (spawner->options->nodes > 1 || set_default("NCCL_SOCKET_IFNAME", "lo"));
}

static bool set_variables(const run_spawner *spawner, int local_rank, int restart_count) {
    const run_options *options = spawner->options;
    return set_torchrun_variables(spawner, local_rank) &&
           set_number("MUSTER_RESTART_COUNT", restart_count) &&
           set_number("MUSTER_SPARE", restart_count > 0 && spawner->cluster->has_spares) &&
           set_text("MUSTER_LAUNCHER_SOCKET", spawner->reports.socket_name) &&
           (!options->label || set_default("PYTHONUNBUFFERED", "1")) &&
           (!options->torch || set_text("MUSTER_TORCH_REPLACE", "nccl,gloo")) &&
           (!options->share_gpu || set_gpu_sharing(spawner, local_rank));
}

/* A spare takes no share from the ranks. It stays unbound, and so can run where one has died. */
static bool bind_to_cores(const run_spawner *spawner, int local_rank) {
    if (local_rank >= spawner->options->ranks)
        return true;
    cpu_set_t share = run_cores_share(&spawner->cores, local_rank, spawner->options->ranks);
    return sched_setaffinity(0, sizeof share, &share) == 0;
}

static bool redirect(int from, int to) {
    return from < 0 || dup2(from, to) >= 0;
}

static _Noreturn void become_rank(const run_spawner *spawner, int local_rank, int restart_count,
                                  const int output[2], pid_t supervisor) {
    char **program = spawner->options->program;
    bool reads_input = run_cluster_rank(spawner->cluster, local_rank) == 0;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == supervisor && set_variables(spawner, local_rank, restart_count) &&
        (!spawner->options->bind || bind_to_cores(spawner, local_rank)) &&
        (reads_input || redirect(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO)) &&
        redirect(output[0], STDOUT_FILENO) && redirect(output[1], STDERR_FILENO)) {
        setrlimit(RLIMIT_NOFILE, &spawner->descriptors);
        sigprocmask(SIG_SETMASK, &spawner->signal_mask, NULL);
        execvp(program[0], program);
    }
    spawner->exec_failures[local_rank] = errno;
    _exit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
}

/* ---- In the supervisor ---- */

static bool open_output(run_spawner *spawner, int local_rank, int output[2]) {
    int rank = run_cluster_rank(spawner->cluster, local_rank);
    output[0] = run_relay_open(&spawner->relay, rank, STDOUT_FILENO);
    output[1] = output[0] < 0 ? -1 : run_relay_open(&spawner->relay, rank, STDERR_FILENO);
    return output[1] >= 0;
}

pid_t run_spawn(run_spawner *spawner, int local_rank, int restart_count) {
    int output[2] = {-1, -1};
    pid_t supervisor = getpid();
    pid_t pid = !spawner->options->label || open_output(spawner, local_rank, output) ? fork() : -1;
    if (pid == 0)
        become_rank(spawner, local_rank, restart_count, output, supervisor);
    int cause = errno;
    if (pid > 0) /* here too, so that the group exists before it can be signalled */
        setpgid(pid, pid);
    for (int i = 0; i < 2; i++) {
        if (output[i] >= 0)
            close(output[i]);
    }
    errno = cause;
    return pid;
}
