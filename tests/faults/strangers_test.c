/* Connections that are no rank's, and what a killed job leaves behind. */
#include "base/clock.h"
#include "base/fork.h"
#include "base/socket.h"
#include "control/notes.h"
#include "support/job.h"

#include <dirent.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

/* A rank that hosts no store has one listening TCP socket. */
static mu_address own_listener(void) {
    for (int fd = 0; fd < 1024; fd++) {
        int listens = 0;
        mu_address address;
        if (!getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) &&
            listens && mu_tcp_local_address(fd, &address) && address.any.sa_family == AF_INET)
            return address;
    }
    FAIL("no listener");
}

static void check_dropped_unanswered(const void *greeting, size_t length) {
    mu_address listener = own_listener();
    char byte = 0;
    int fd = mu_tcp_connect(&listener, MU_NEVER, -1);
    CHECK(fd >= 0 && mu_socket_send(fd, greeting, length, MU_NEVER, -1));
    CHECK(mu_socket_wait(fd, POLLIN, MU_NEVER, -1) && recv(fd, &byte, 1, 0) <= 0);
    mu_fd_close(&fd);
}

RANKS_TEST(a_control_link_demands_the_secret, 2) {
    struct {
        mu_note_header header;
        mu_hello hello;
    } no_secret = {{.length = sizeof(mu_hello), .type = MU_NOTE_HELLO},
                   {.version = MU_PROTOCOL_VERSION}};
    muster_group *group = job_open(NULL);
    int silent[200];
    for (size_t i = 0; rank == 1 && i < MU_LENGTH(silent); i++) {
        mu_address listener = own_listener();
        silent[i] = mu_tcp_connect(&listener, MU_NEVER, -1);
    }
    if (rank == 1) {
        check_dropped_unanswered(&no_secret, sizeof no_secret);
        check_dropped_unanswered("GET / HTTP/1.1\r\n\r\n", 18);
        check_dropped_unanswered(&(mu_note_header){.type = MU_NOTE_VERDICT},
                                 sizeof(mu_note_header));
        CHECK(mu_socket_wait(silent[0], POLLIN, MU_NEVER, -1));
    }
    CHECK_OK(muster_barrier(group, NULL));
    CHECK_OK(muster_group_close(group));
}

/* Namespaces of the test's own start empty, so whatever is in them afterwards is the job's. */
static void enter_empty_machine(void) {
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    if (unshare(CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC))
        test_skip("making namespaces is not permitted");
    CHECK(!mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
    CHECK(!mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) &&
          !mount("tmpfs", "/tmp", "tmpfs", 0, NULL));
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(fd >= 0 && !ioctl(fd, SIOCSIFFLAGS, &loopback));
    close(fd);
}

static void check_empty_folder(const char *path) {
    DIR *folder = opendir(path);
    CHECK(folder);
    for (struct dirent *entry; (entry = readdir(folder));)
        CHECK(!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."));
    closedir(folder);
}

static void check_only_a_heading(const char *path) {
    char line[512];
    FILE *table = fopen(path, "re");
    CHECK(table && fgets(line, sizeof line, table));
    if (fgets(line, sizeof line, table))
        FAIL("%s still lists %s", path, line);
    fclose(table);
}

static uint64_t seed;

static void be_killed_while_starting(int rank) {
    muster_group *group = NULL;
    uint64_t state = seed * 4 + rank;
    job_sync();
    CHECK_OK(muster_group_open(NULL, &group));
    mu_sleep_until(mu_now() + (int64_t)(test_random(&state) % (5 * MU_MS)));
    job_raise(SIGKILL);
}

TEST(ranks_killed_while_starting_leave_nothing) {
    enter_empty_machine();
    for (seed = 0; seed < 40; seed++)
        job_run(4, be_killed_while_starting);
    check_empty_folder("/dev/shm");
    check_empty_folder("/tmp");
    check_only_a_heading("/proc/sysvipc/shm");
    check_only_a_heading("/proc/self/net/unix");
}
