/* What the fuzz targets share. Each is one file, and a program of its own. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "base/error.h"
#include "store/protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

/* The sanitizer's trace tells which one failed. */
#define REQUIRE(condition) ((condition) ? (void)0 : abort())

/* libFuzzer's entry. */
#define FUZZ(input)                                                   \
    static void fuzz(mu_bytes);                                       \
    int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);  \
    int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) { \
        fuzz((mu_bytes){(const char *)bytes, length});                \
        return 0;                                                     \
    }                                                                 \
    static void fuzz(mu_bytes(input))

/* Inputs hold addresses, and none of them may be dialled. */
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length);
/* NOLINTNEXTLINE(misc-definitions-in-headers) */
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length) {
    (void)fd, (void)address, (void)length;
    errno = ECONNREFUSED;
    return -1;
}

/* Takes that many bytes off the input, or all that it has. */
static inline mu_bytes take_bytes(mu_bytes *input, size_t wanted) {
    mu_bytes taken = {input->data, MU_MIN(wanted, input->length)};
    *input = (mu_bytes){input->data + taken.length, input->length - taken.length};
    return taken;
}

static inline uint8_t take_byte(mu_bytes *input) {
    return input->length > 0 ? (uint8_t)*take_bytes(input, 1).data : 0;
}

/* A copy with a NUL after it and nothing more, so that reading further is caught. */
static inline char *copy_of(mu_bytes bytes) {
    char *copy = calloc(1, bytes.length + 1);
    REQUIRE(copy);
    return bytes.length > 0 ? memcpy(copy, bytes.data, bytes.length) : copy;
}

static inline void open_socket_pair(int ends[2]) {
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
}

#endif
