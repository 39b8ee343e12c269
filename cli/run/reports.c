#include "run/reports.h"

#include "run/system.h"

#include <inttypes.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* A rank writes right after it has connected, unless it loses the processor in between. */
enum { WRITING_MS = 1000 };

bool run_reports_open(run_reports *reports) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(reports->socket_name, sizeof reports->socket_name, "muster/run/%" PRIx64,
                          run_unique_number());
    memcpy(address.sun_path + 1, reports->socket_name, length);
    reports->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (reports->listener < 0 ||
        bind(reports->listener, (struct sockaddr *)&address,
             offsetof(struct sockaddr_un, sun_path) + 1 + length) ||
        listen(reports->listener, SOMAXCONN))
        return run_say("cannot listen for the ranks' reports: %m");
    return true;
}

static bool is_this_user(int fd) {
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

bool run_reports_take(const run_reports *reports, run_report *report) {
    for (int fd; (fd = accept4(reports->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        *report = (run_report){0};
        bool is_read = is_this_user(fd) &&
                       poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, WRITING_MS) > 0 &&
                       read(fd, report->text, sizeof report->text - 1) > 0;
        close(fd);
        if (is_read)
            return true;
    }
    return false;
}

pid_t run_report_local_pid(const run_report *report) {
    char *rest = NULL;
    pid_t pid = (pid_t)strtol(report->text, &rest, 10);
    return pid > 0 && *rest == ' ' && run_is_this_host(rest + 1) ? pid : 0;
}
