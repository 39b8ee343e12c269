/* Stream sockets. Every descriptor is non-blocking and tracked (base/fork.h). The functions that
 * return a descriptor give -1 and errno on failure; those that return bool set errno too:
 * ETIMEDOUT at the deadline, ECONNRESET at the end of the stream, ECANCELED once `cancel_fd`
 * (-1: none) is readable. */
#ifndef MU_BASE_SOCKET_H
#define MU_BASE_SOCKET_H

#include "base/address.h"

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
