/* Stream sockets. Every descriptor is non-blocking and tracked (base/fork.h). The functions that
 * return a descriptor give -1 and errno on failure; those that return bool set errno too:
 * ETIMEDOUT at the deadline, ECONNRESET at the end of the stream, ECANCELED once `cancel_fd`
 * (-1: none) is readable. */
#ifndef MU_BASE_SOCKET_H
#define MU_BASE_SOCKET_H

#include "base/text.h"

#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>

typedef union mu_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} mu_address;

mu_address mu_address_loopback(void);
/* Digits alone, as in "10.0.0.1" or "fe80::1%eth0". The port is 0. */
bool mu_address_parse(const char *host, mu_address *address);
bool mu_address_is_loopback(const mu_address *address);
int mu_address_port(const mu_address *address);
void mu_address_set_port(mu_address *address, int port);
/* "127.0.0.1:29500", "[::1]:29500". */
void mu_text_add_address(mu_text *text, const mu_address *address);

/* Port 0 is replaced by the port that was picked. */
int mu_tcp_listen(mu_address *address);
/* Starts to connect; the socket turns writable when that is over. */
int mu_tcp_dial(const mu_address *address);
int mu_tcp_connect(const mu_address *address, int64_t deadline, int cancel_fd);
bool mu_tcp_local_address(int fd, mu_address *address);

/* Sockets in the abstract namespace, which leave no file behind. */
int mu_unix_listen(const char *name);
int mu_unix_connect(const char *name);
bool mu_unix_peer_is_this_user(int fd);
bool mu_unix_send_fd(int fd, int passed);
int mu_unix_receive_fd(int fd);

int mu_socket_accept(int listener);
/* `events` as for poll(2). */
bool mu_socket_wait(int fd, short events, int64_t deadline, int cancel_fd);
bool mu_socket_send(int fd, const void *data, size_t length, int64_t deadline, int cancel_fd);
bool mu_socket_receive(int fd, void *data, size_t length, int64_t deadline, int cancel_fd);

/* An eventfd: readable from a signal until it is cleared. */
int mu_event_open(void);
void mu_event_signal(int fd);
void mu_event_clear(int fd);

#endif
