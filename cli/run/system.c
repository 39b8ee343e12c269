#include "run/system.h"

#include "common/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* A process that is stuck in a driver cannot die. */
enum { LONGEST_KILL_MS = 30000, KILL_PAUSE_MS = 2 };
/* The library cuts longer names. */
enum { LONGEST_REPORTED_HOST = 39 };

int64_t run_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void run_sleep_ms(int ms) {
    usleep((useconds_t)ms * 1000);
}

bool run_say(const char *format, ...) {
    char sentence[2048];
    char line[2 * sizeof sentence] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    /* The ranks share stderr, so the line goes out in one write. */
    FILE *memory = fmemopen(line, sizeof line - 1, "w");
    if (memory) {
        cli_print_plain(memory, sentence);
        fclose(memory);
    }
    fprintf(stderr, "muster run: %s\n", memory ? line : "out of memory");
    return false;
}

void run_read_file(const char *path, char *text, size_t capacity) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, capacity - 1);
    text[length > 0 ? length : 0] = '\0';
    if (fd >= 0)
        close(fd);
}

int64_t run_setting_ms(const char *variable, int64_t fallback) {
    const char *setting = getenv(variable);
    int64_t ms = 0;
    return setting && cli_parse_integer(setting, 1, INT64_MAX / 4, &ms) ? ms : fallback;
}

uint64_t run_unique_number(void) {
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number)
        return number;
    return (uint64_t)getpid() << 40 ^ (uint64_t)run_now_ms();
}

bool run_is_this_host(const char *host) {
    char own[256] = "";
    gethostname(own, sizeof own - 1);
    return strncmp(host, own, LONGEST_REPORTED_HOST) == 0;
}

/* The file reads "PID (NAME) STATE PARENT ...", and the name may hold anything. */
run_process run_read_process(pid_t pid) {
    char path[32];
    char stat[256];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    run_read_file(path, stat, sizeof stat);
    const char *rest = strrchr(stat, ')');
    if (!rest || strlen(rest) <= strlen(") S "))
        return (run_process){0};
    return (run_process){rest[strlen(") ")], (pid_t)strtol(rest + strlen(") S "), NULL, 10)};
}

/* Gives the pid of one that it found, or 0. */
static pid_t kill_children(pid_t spared_session) {
    DIR *processes = opendir("/proc");
    pid_t found = 0;
    if (!processes)
        return 0;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && run_read_process(pid).parent == getpid() && getsid(pid) != spared_session) {
            kill(pid, SIGKILL);
            waitpid(pid, NULL, WNOHANG);
            found = pid;
        }
    }
    closedir(processes);
    return found;
}

static bool has_children(void) {
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 || errno != ECHILD;
}

void run_kill_descendants(pid_t spared_session) {
    int64_t deadline = run_now_ms() + LONGEST_KILL_MS;
    for (pid_t left; has_children() && (left = kill_children(spared_session));) {
        if (run_now_ms() > deadline) {
            run_say("process %d does not die of SIGKILL", left);
            return;
        }
        run_sleep_ms(KILL_PAUSE_MS);
    }
}
