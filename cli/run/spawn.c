#include "run/spawn.h"

#include "run/environment.h"
#include "run/system.h"

#include <errno.h>
#include <fcntl.h>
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

static _Noreturn void become_rank(const run_spawner *spawner, int local_rank, char **variables,
                                  const int output[2], pid_t supervisor) {
    char **program = spawner->options->program;
    bool reads_input = run_cluster_rank(spawner->cluster, local_rank) == 0;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == supervisor &&
        (!spawner->options->bind || bind_to_cores(spawner, local_rank)) &&
        (reads_input || redirect(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO)) &&
        redirect(output[0], STDOUT_FILENO) && redirect(output[1], STDERR_FILENO)) {
        setrlimit(RLIMIT_NOFILE, &spawner->descriptors);
        sigprocmask(SIG_SETMASK, &spawner->signal_mask, NULL);
        execvpe(program[0], program, variables);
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
    run_environment environment;
    bool is_ready = run_environment_make(&environment, spawner->options, spawner->cluster,
                                         spawner->reports.socket_name, local_rank, restart_count) &&
                    (!spawner->options->label || open_output(spawner, local_rank, output));
    pid_t pid = is_ready ? fork() : -1;
    if (pid == 0)
        become_rank(spawner, local_rank, environment.entries, output, supervisor);
    int cause = errno;
    if (pid > 0) /* here too, so that the group exists before it can be signalled */
        setpgid(pid, pid);
    for (int i = 0; i < 2; i++) {
        if (output[i] >= 0)
            close(output[i]);
    }
    run_environment_free(&environment);
    errno = cause;
    return pid;
}
