#include "run/terminal.h"

#include "run/system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* No signal tells a running job that it has been moved to or from the foreground. */
enum { LOOK_AGAIN_MS = 100, MOST_PROCESSES = 256 };

static bool is_in_background(void) {
    pid_t foreground = tcgetpgrp(STDIN_FILENO);
    return foreground > 0 && foreground != getpgrp();
}

bool run_terminal_open(run_terminal *terminal, bool is_read) {
    *terminal = (run_terminal){.keyboard = -1, .pipe = {-1, -1}};
    if (!is_read || !is_in_background()) {
        terminal->is_given = is_read && tcgetpgrp(STDIN_FILENO) > 0;
        return true;
    }
    terminal->keyboard = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return terminal->keyboard >= 0 && pipe2(terminal->pipe, O_CLOEXEC) == 0;
}

void run_terminal_hand_over(run_terminal *terminal) {
    if (terminal->keyboard < 0)
        return;
    dup2(terminal->pipe[0], STDIN_FILENO);
    close(terminal->pipe[0]);
    close(terminal->pipe[1]);
    close(terminal->keyboard);
}

/* ---- Forwarding ---- */

static bool has_room(int fd) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) > 0;
}

/* The write cannot block, as the pipe has room, nor fail, as the front keeps its other end too. */
static void forward(run_terminal *terminal) {
    char typed[PIPE_BUF];
    ssize_t length = read(terminal->keyboard, typed, sizeof typed);
    if (length > 0 ? write(terminal->pipe[1], typed, length) > 0 : length < 0 && errno == EAGAIN)
        return;
    close(terminal->pipe[1]);
    close(terminal->keyboard);
    terminal->keyboard = -1;
}

void run_terminal_wait(run_terminal *terminal, int fd) {
    bool is_forwarded = terminal->keyboard >= 0;
    bool reads = is_forwarded && !is_in_background() && has_room(terminal->pipe[1]);
    struct pollfd events[] = {{.fd = fd, .events = POLLIN},
                              {.fd = reads ? terminal->keyboard : -1, .events = POLLIN}};
    poll(events, 2, is_forwarded || terminal->is_given ? LOOK_AGAIN_MS : -1);
    if (events[1].revents && !is_in_background())
        forward(terminal);
}

/* ---- Watching for reads ---- */

typedef struct process_list {
    pid_t pids[MOST_PROCESSES];
    int count;
} process_list;

static bool is_terminal(pid_t pid, unsigned long fd) {
    char path[64];
    struct stat theirs;
    struct stat own;
    snprintf(path, sizeof path, "/proc/%d/fd/%lu", pid, fd);
    return stat(path, &theirs) == 0 && fstat(STDIN_FILENO, &own) == 0 && S_ISCHR(theirs.st_mode) &&
           theirs.st_rdev == own.st_rdev;
}

static bool is_select(long call) {
#ifdef SYS_select
    if (call == SYS_select)
        return true;
#endif
    return call == SYS_pselect6;
}

/* The file starts with the system call that the thread is in, or was in when it was stopped, and
 * its first argument. A line editor waits in a select on descriptor 0 alone. */
static bool waits_for_input(pid_t pid, pid_t thread) {
    char path[64];
    char text[64];
    char *rest = NULL;
    snprintf(path, sizeof path, "/proc/%d/task/%d/syscall", pid, thread);
    run_read_file(path, text, sizeof text);
    long call = strtol(text, &rest, 10);
    if (rest == text)
        return false;
    unsigned long argument = strtoul(rest, NULL, 16);
    if (call == SYS_read || call == SYS_readv)
        return is_terminal(pid, argument);
    return is_select(call) && argument == 1;
}

/* Lists those that have inherited the terminal, which leaves out all ranks but rank 0. */
static void add_children(process_list *list, pid_t pid, pid_t thread) {
    char path[64];
    char text[4096];
    char *rest = text;
    snprintf(path, sizeof path, "/proc/%d/task/%d/children", pid, thread);
    run_read_file(path, text, sizeof text);
    for (pid_t child;
         list->count < MOST_PROCESSES && (child = (pid_t)strtol(rest, &rest, 10)) > 0;) {
        if (is_terminal(child, STDIN_FILENO))
            list->pids[list->count++] = child;
    }
}

static bool has_reading_thread(process_list *list, pid_t pid) {
    char path[32];
    bool is_found = false;
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    if (!threads)
        return false;
    for (const struct dirent *entry; !is_found && (entry = readdir(threads));) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        is_found = waits_for_input(pid, thread);
        add_children(list, pid, thread);
    }
    closedir(threads);
    return is_found;
}

bool run_terminal_is_read_in_background(const run_terminal *terminal, pid_t supervisor) {
    process_list list = {.count = 0};
    if (!terminal->is_given || !is_in_background())
        return false;
    add_children(&list, supervisor, supervisor);
    for (int i = 0; i < list.count; i++) {
        if (has_reading_thread(&list, list.pids[i]))
            return true;
    }
    return false;
}
