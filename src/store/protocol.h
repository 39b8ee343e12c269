/* PyTorch's TCPStore protocol. A request is an opcode and its arguments. Integers are
 * little-endian, a string is a 64-bit length and its bytes, and a list is a 64-bit count and its
 * strings. There is no error reply: the server hangs up. */
#ifndef MU_STORE_PROTOCOL_H
#define MU_STORE_PROTOCOL_H

#include "base/buffer.h"
#include "base/compiler.h"

#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "integers travel in host order");

typedef enum mu_opcode {
    MU_STORE_VALIDATE,
    MU_STORE_SET,
    MU_STORE_COMPARE_SET,
    MU_STORE_GET,
    MU_STORE_ADD,
    MU_STORE_CHECK,
    MU_STORE_WAIT,
    MU_STORE_NUM_KEYS,
    MU_STORE_DELETE,
    MU_STORE_APPEND,
    MU_STORE_MULTI_GET,
    MU_STORE_MULTI_SET,
    MU_STORE_CANCEL_WAIT,
    MU_STORE_PING,
    MU_STORE_QUEUE_PUSH,
    MU_STORE_QUEUE_POP,
    MU_STORE_QUEUE_LEN,
    MU_STORE_LIST_KEYS,
    MU_STORE_BARRIER,
    MU_STORE_OPCODES
} mu_opcode;

/* One-byte replies. Only muster's server sends the last, to a CHECK of the wrong token. */
enum { MU_STORE_READY = 0, MU_STORE_NOT_READY = 1, MU_STORE_CANCELLED = 1, MU_STORE_REFUSED = 2 };

#define MU_STORE_MAGIC UINT32_C(0x3C85F7CE)
/* A client shows its token by checking for this key with the token appended. PyTorch's server takes
 * that for any other check, and stores nothing. */
#define MU_STORE_TOKEN_KEY "/muster/token/"

#define MU_STORE_LONGEST_KEY (8 * MU_KIB)
#define MU_STORE_LONGEST_VALUE (8 * MU_MIB)
#define MU_STORE_LONGEST_LIST ((size_t)131072)

typedef struct mu_bytes {
    const char *data;
    size_t length;
} mu_bytes;

static inline mu_bytes mu_bytes_of(const char *string) {
    return (mu_bytes){string, strlen(string)};
}

static inline mu_bytes mu_bytes_in(const mu_buffer *buffer) {
    return (mu_bytes){buffer->data, buffer->length};
}

static inline bool mu_bytes_equal(mu_bytes a, mu_bytes b) {
    return a.length == b.length && (a.length == 0 || memcmp(a.data, b.data, a.length) == 0);
}

static inline void mu_put_byte(mu_buffer *to, uint8_t byte) {
    mu_buffer_append(to, &byte, sizeof byte);
}

static inline void mu_put_u32(mu_buffer *to, uint32_t number) {
    mu_buffer_append(to, &number, sizeof number);
}

static inline void mu_put_u64(mu_buffer *to, uint64_t number) {
    mu_buffer_append(to, &number, sizeof number);
}

static inline void mu_put_string(mu_buffer *to, mu_bytes string) {
    mu_put_u64(to, string.length);
    mu_buffer_append(to, string.data, string.length);
}

/* These advance `*at`; the caller has seen that the bytes are there. */
static inline uint32_t mu_take_u32(const char **at) {
    uint32_t number;
    memcpy(&number, *at, sizeof number);
    *at += sizeof number;
    return number;
}

static inline uint64_t mu_take_u64(const char **at) {
    uint64_t number;
    memcpy(&number, *at, sizeof number);
    *at += sizeof number;
    return number;
}

static inline mu_bytes mu_take_string(const char **at) {
    size_t length = mu_take_u64(at);
    *at += length;
    return (mu_bytes){*at - length, length};
}

#endif
