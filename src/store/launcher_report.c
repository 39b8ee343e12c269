#include "store/launcher_report.h"

#include "base/fork.h"
#include "base/socket.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char socket_name[64];

/* Reports come from muster's own thread, where getenv could race with the program's setenv. */
__attribute__((constructor)) static void read_socket_name(void) {
    const char *name = getenv("MUSTER_LAUNCHER_SOCKET");
    snprintf(socket_name, sizeof socket_name, "%s", name ? name : "");
}

void mu_launcher_report_lost(const char *host, int pid) {
    char line[128];
    if (!*socket_name || pid == 0)
        return;
    snprintf(line, sizeof line, "%d %s", pid, host);
    int fd = mu_unix_connect(socket_name);
    if (fd >= 0)
        send(fd, line, strlen(line), MSG_DONTWAIT | MSG_NOSIGNAL);
    mu_fd_close(&fd);
}
