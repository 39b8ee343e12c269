#include "base/socket.h"

#include "base/clock.h"
#include "base/fork.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/un.h>
#include <unistd.h>

/* The kernel lowers it to net.core.somaxconn. */
enum { BACKLOG = 65535 };

static int open_socket(int family) {
    return mu_fd_track(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static int open_tcp(const mu_address *address) {
    int fd = open_socket(address->any.sa_family);
    int on = 1;
    if (fd >= 0) /* accepted sockets inherit it */
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return fd;
}

int mu_tcp_listen(mu_address *address) {
    int fd = open_tcp(address);
    int on = 1;
    if (fd < 0)
        return -1;
    /* A fixed port must be bindable while the last job's connections linger. */
    if (mu_address_port(address) != 0)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(fd, &address->any, mu_address_length(address)) || listen(fd, BACKLOG) ||
        !mu_tcp_local_address(fd, address))
        mu_fd_close(&fd);
    return fd;
}

int mu_tcp_dial(const mu_address *address) {
    int fd = open_tcp(address);
    if (fd >= 0 && connect(fd, &address->any, mu_address_length(address)) && errno != EINPROGRESS)
        mu_fd_close(&fd);
    return fd;
}

/* Dialling a free local port can pick that very port as the source, and succeed. */
static bool is_connected_to_itself(int fd, const mu_address *address) {
    mu_address local;
    return mu_tcp_local_address(fd, &local) && !memcmp(&local, address, mu_address_length(address));
}

int mu_tcp_connect(const mu_address *address, int64_t deadline, int cancel_fd) {
    int fd = mu_tcp_dial(address);
    int failure = 0;
    socklen_t length = sizeof failure;
    if (fd < 0)
        return -1;
    if (!mu_socket_wait(fd, POLLOUT, deadline, cancel_fd) ||
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &length))
        failure = errno;
    if (!failure && is_connected_to_itself(fd, address)) {
        struct linger reset = {.l_onoff = 1};
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
        failure = ECONNREFUSED;
    }
    if (failure) {
        mu_fd_close(&fd);
        errno = failure;
    }
    return fd;
}

bool mu_tcp_local_address(int fd, mu_address *address) {
    socklen_t length = sizeof *address;
    memset(address, 0, sizeof *address);
    return getsockname(fd, &address->any, &length) == 0;
}

static socklen_t abstract_address(const char *name, struct sockaddr_un *address) {
    size_t length = strnlen(name, sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

int mu_unix_listen(const char *name) {
    struct sockaddr_un address;
    socklen_t length = abstract_address(name, &address);
    int fd = open_socket(AF_UNIX);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, length) || listen(fd, BACKLOG)))
        mu_fd_close(&fd);
    return fd;
}

int mu_unix_connect(const char *name) {
    struct sockaddr_un address;
    socklen_t length = abstract_address(name, &address);
    int fd = open_socket(AF_UNIX);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, length))
        mu_fd_close(&fd);
    return fd;
}

bool mu_unix_peer_is_this_user(int fd) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

/* One byte of data, since a descriptor cannot travel alone. */
typedef struct fd_message {
    struct msghdr header;
    struct iovec part;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} fd_message;

static void init_fd_message(fd_message *message) {
    memset(message, 0, sizeof *message);
    message->part = (struct iovec){.iov_base = &message->byte, .iov_len = 1};
    message->header.msg_iov = &message->part;
    message->header.msg_iovlen = 1;
    message->header.msg_control = message->control;
    message->header.msg_controllen = sizeof message->control;
}

bool mu_unix_send_fd(int fd, int passed) {
    fd_message message;
    init_fd_message(&message);
    struct cmsghdr *control = (struct cmsghdr *)(void *)message.control;
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof passed);
    memcpy(CMSG_DATA(control), &passed, sizeof passed);
    return sendmsg(fd, &message.header, MSG_NOSIGNAL) == 1;
}

int mu_unix_receive_fd(int fd) {
    fd_message message;
    init_fd_message(&message);
    ssize_t got = recvmsg(fd, &message.header, MSG_CMSG_CLOEXEC);
    struct cmsghdr *control = got == 1 ? CMSG_FIRSTHDR(&message.header) : NULL;
    int passed = -1;
    if (control && control->cmsg_type == SCM_RIGHTS)
        memcpy(&passed, CMSG_DATA(control), sizeof passed);
    else if (got >= 0)
        errno = got == 0 ? ECONNRESET : EMFILE;
    return mu_fd_track(passed);
}

int mu_socket_accept(int listener) {
    return mu_fd_track(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

bool mu_socket_wait(int fd, short events, int64_t deadline, int cancel_fd) {
    struct pollfd watched[] = {{.fd = fd, .events = events}, {.fd = cancel_fd, .events = POLLIN}};
    for (;;) {
        int ready = poll(watched, MU_LENGTH(watched), mu_ms_until(deadline));
        if (ready < 0 && errno != EINTR)
            return false;
        if (ready > 0 && !watched[1].revents)
            return true;
        if (ready > 0 || mu_now() >= deadline) {
            errno = ready > 0 ? ECANCELED : ETIMEDOUT;
            return false;
        }
    }
}

static bool should_retry(int fd, short events, int64_t deadline, int cancel_fd) {
    return errno == EINTR || (errno == EAGAIN && mu_socket_wait(fd, events, deadline, cancel_fd));
}

bool mu_socket_send(int fd, const void *data, size_t length, int64_t deadline, int cancel_fd) {
    for (size_t done = 0; done < length;) {
        ssize_t sent = send(fd, (const char *)data + done, length - done, MSG_NOSIGNAL);
        if (sent >= 0)
            done += (size_t)sent;
        else if (!should_retry(fd, POLLOUT, deadline, cancel_fd))
            return false;
    }
    return true;
}

bool mu_socket_receive(int fd, void *data, size_t length, int64_t deadline, int cancel_fd) {
    for (size_t done = 0; done < length;) {
        ssize_t got = recv(fd, (char *)data + done, length - done, 0);
        if (got == 0)
            errno = ECONNRESET;
        if (got > 0)
            done += (size_t)got;
        else if (!should_retry(fd, POLLIN, deadline, cancel_fd))
            return false;
    }
    return true;
}

int mu_event_open(void) {
    return mu_fd_track(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
}

void mu_event_signal(int fd) {
    eventfd_write(fd, 1);
}

void mu_event_clear(int fd) {
    eventfd_t ignored;
    eventfd_read(fd, &ignored);
}
