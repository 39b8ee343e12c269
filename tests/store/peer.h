/* The other end of a store's connection, played by hand on loopback. */
#ifndef TESTS_STORE_PEER_H
#define TESTS_STORE_PEER_H

#include "store/protocol.h"
#include "support/test.h"

typedef struct peer_address {
    char text[160];
} peer_address;

peer_address peer_tcp_address(const char *host, int port);
/* "file://" and a path in the test's folder. */
peer_address peer_file_address(void);
const char *peer_file_path(void);

/* A store on a free loopback port. */
muster_store *peer_serve(void);
/* One that answers whatever comes with `answer` (empty: nothing), until the test ends. */
int peer_serve_junk(const char *answer);

int peer_connect(int port);
/* The same, and validated. */
int peer_greet(int port);

/* A format has a letter for each field: b a byte, w 32 bits, q 64 bits (all given as int), and s a
 * string with its length. */
void peer_pack(mu_buffer *to, const char *format, ...);
void peer_send(int fd, const char *format, ...);
#define PEER_EXPECT(fd, ...) peer_expect(__FILE__, __LINE__, fd, __VA_ARGS__)
void peer_expect(const char *file, int line, int fd, const char *format, ...);
/* False if the other end hung up. Frees the buffer. */
bool peer_send_buffer(int fd, mu_buffer *bytes);
/* Shows that earlier requests are done, and that no reply of theirs is on its way. */
#define PEER_SYNC(fd) (peer_send(fd, "bw", MU_STORE_PING, 77), PEER_EXPECT(fd, "w", 77))
/* Reads until the other end hangs up; false if it does not. */
bool peer_is_dropped(int fd);

void peer_check_value(muster_store *store, const char *key, const char *expected);
/* A set and a get work. */
void peer_check_serves(muster_store *store);

#endif
