#include "peer.h"

#include "base/clock.h"
#include "base/fork.h"
#include "base/socket.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { PATIENT_MS = 60000 };

peer_address peer_tcp_address(const char *host, int port) {
    peer_address address;
    snprintf(address.text, sizeof address.text, "tcp://%s:%d", host, port);
    return address;
}

const char *peer_file_path(void) {
    static char path[128];
    snprintf(path, sizeof path, "%s/store", test_folder());
    return path;
}

peer_address peer_file_address(void) {
    peer_address address;
    snprintf(address.text, sizeof address.text, "file://%s", peer_file_path());
    return address;
}

muster_store *peer_serve(void) {
    muster_store *store = NULL;
    CHECK_OK(muster_store_serve("tcp://127.0.0.1:0", &store));
    return store;
}

int peer_serve_junk(const char *answer) {
    mu_address address = mu_address_loopback();
    int tracked = mu_tcp_listen(&address);
    int listener = dup(tracked); /* a fork closes the library's descriptors */
    pid_t child = fork();
    CHECK(listener >= 0 && child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        while (mu_socket_wait(listener, POLLIN, MU_NEVER, -1))
            mu_socket_send(mu_socket_accept(listener), answer, strlen(answer), MU_NEVER, -1);
        _exit(EXIT_FAILURE);
    }
    mu_fd_close(&tracked);
    close(listener);
    return mu_address_port(&address);
}

int peer_connect(int port) {
    mu_address address = mu_address_loopback();
    mu_address_set_port(&address, port);
    int fd = mu_tcp_connect(&address, mu_deadline_in(PATIENT_MS), -1);
    CHECK(fd >= 0);
    return fd;
}

int peer_greet(int port) {
    int fd = peer_connect(port);
    peer_send(fd, "bw", MU_STORE_VALIDATE, MU_STORE_MAGIC);
    return fd;
}

static void pack(mu_buffer *to, const char *format, va_list fields) {
    for (; *format; format++) {
        if (*format == 's')
            mu_put_string(to, mu_bytes_of(va_arg(fields, const char *)));
        else if (*format == 'q')
            mu_put_u64(to, (uint64_t)va_arg(fields, int));
        else if (*format == 'w')
            mu_put_u32(to, (uint32_t)va_arg(fields, int));
        else
            mu_put_byte(to, (uint8_t)va_arg(fields, int));
    }
    CHECK(!to->failed);
}

void peer_pack(mu_buffer *to, const char *format, ...) {
    va_list fields;
    va_start(fields, format);
    pack(to, format, fields);
    va_end(fields);
}

bool peer_send_buffer(int fd, mu_buffer *bytes) {
    bool sent = mu_socket_send(fd, bytes->data, bytes->length, mu_deadline_in(PATIENT_MS), -1);
    CHECK(sent || errno != ETIMEDOUT);
    mu_buffer_free(bytes);
    return sent;
}

void peer_send(int fd, const char *format, ...) {
    mu_buffer bytes = {0};
    va_list fields;
    va_start(fields, format);
    pack(&bytes, format, fields);
    va_end(fields);
    CHECK(peer_send_buffer(fd, &bytes));
}

void peer_expect(const char *file, int line, int fd, const char *format, ...) {
    mu_buffer expected = {0};
    va_list fields;
    va_start(fields, format);
    pack(&expected, format, fields);
    va_end(fields);
    char *actual = test_alloc(expected.length);
    if (!mu_socket_receive(fd, actual, expected.length, mu_deadline_in(PATIENT_MS), -1))
        test_fail(file, line, "no reply: %s", strerror(errno));
    if (!mu_bytes_equal(mu_bytes_in(&expected), (mu_bytes){actual, expected.length}))
        test_fail(file, line, "the reply differs");
    free(actual);
    mu_buffer_free(&expected);
}

bool peer_is_dropped(int fd) {
    char ignored[4096];
    while (mu_socket_receive(fd, ignored, sizeof ignored, mu_deadline_in(PATIENT_MS), -1))
        continue;
    bool is_dropped = errno != ETIMEDOUT;
    mu_fd_close(&fd);
    return is_dropped;
}

void peer_check_value(muster_store *store, const char *key, const char *expected) {
    void *value = NULL;
    size_t length = 0;
    CHECK_OK(muster_store_get(store, key, PATIENT_MS, &value, &length));
    if (length != strlen(expected) || strcmp(value, expected) != 0)
        FAIL("'%s' holds '%s', not '%s'", key, (const char *)value, expected);
    muster_store_free(value);
}

void peer_check_serves(muster_store *store) {
    CHECK_OK(muster_store_set(store, "probe", "alive", strlen("alive")));
    peer_check_value(store, "probe", "alive");
}
