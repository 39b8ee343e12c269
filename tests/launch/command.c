#include "command.h"

#include "base/socket.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define OUTPUT_CAPACITY (16 * MU_MIB)

static _Noreturn void become_shell(const char *script, int output, const char *terminal) {
    for (int number = 1; number < SIGRTMIN; number++)
        signal(number, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("muster", MUSTER_PROGRAM, 1);
    setenv("rank", RANK_PROGRAM, 1);
    setenv("unresponsive", UNRESPONSIVE_PROGRAM, 1);
    if (terminal)
        CHECK(setsid() > 0 && dup2(open(terminal, O_RDWR | O_CLOEXEC), STDIN_FILENO) >= 0);
    CHECK(!chdir(test_folder()) && dup2(output, STDOUT_FILENO) >= 0 &&
          dup2(output, STDERR_FILENO) >= 0);
    execl("/bin/sh", "sh", "-c", script, NULL);
    FAIL("cannot run the shell");
}

static command start(const char *script, const char *terminal) {
    int ends[2];
    char *output =
        mmap(NULL, OUTPUT_CAPACITY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(output != MAP_FAILED && !pipe2(ends, O_CLOEXEC));
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0)
        become_shell(script, ends[1], terminal);
    close(ends[1]);
    return (command){.pid = pid, .output_fd = ends[0], .output = output};
}

command command_start(const char *script) {
    return start(script, NULL);
}

command command_start_on_terminal(const char *script, int *keyboard) {
    *keyboard = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (*keyboard < 0)
        test_skip("there are no pseudo-terminals");
    CHECK(!grantpt(*keyboard) && !unlockpt(*keyboard));
    return start(script, ptsname(*keyboard));
}

command command_start_node(int node, int nodes, const char *rest) {
    char script[512];
    if (!getenv("port"))
        command_reserve_port();
    snprintf(script, sizeof script,
             "exec $muster run --nnodes %d --node-rank %d --rendezvous 127.0.0.1:$port %s", nodes,
             node, rest);
    return command_start(script);
}

static bool read_more(command *running) {
    ssize_t got = read(running->output_fd, running->output + running->length,
                       OUTPUT_CAPACITY - 1 - running->length);
    CHECK(got >= 0);
    running->length += (size_t)got;
    return got > 0;
}

int command_count(const command *running, const char *piece) {
    int count = 0;
    for (const char *at = running->output; (at = strstr(at, piece)); at++)
        count++;
    return count;
}

void command_await(command *running, const char *piece, int times) {
    while (command_count(running, piece) < times) {
        if (!read_more(running))
            FAIL("'%s' is not %d times in: %s", piece, times, running->output);
    }
}

int command_finish(command *running) {
    int status = 0;
    while (read_more(running))
        continue;
    close(running->output_fd);
    CHECK(waitpid(running->pid, &status, 0) == running->pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

const char *command_expect(command running, int status) {
    int actual = command_finish(&running);
    if (actual != status)
        FAIL("status %d, not %d: %s", actual, status, running.output);
    return running.output;
}

int command_number_after(const command *running, const char *word) {
    const char *found = strstr(running->output, word);
    CHECK(found);
    return (int)strtol(found + strlen(word), NULL, 10);
}

const char *command_run(const char *script, int status) {
    command running = command_start(script);
    int actual = command_finish(&running);
    if (actual != status)
        FAIL("`%s` gave status %d, not %d: %s", script, actual, status, running.output);
    return running.output;
}

void command_await_stop(pid_t pid) {
    char script[96];
    snprintf(script, sizeof script,
             "until grep -q '^State:.T' /proc/%d/status; do sleep 0.01; done", pid);
    command_run(script, 0);
}

void command_reserve_port(void) {
    mu_address address = mu_address_loopback();
    char digits[16];
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK(!bind(fd, &address.any, sizeof address.v4) && mu_tcp_local_address(fd, &address));
    snprintf(digits, sizeof digits, "%d", mu_address_port(&address));
    setenv("port", digits, 1);
}
