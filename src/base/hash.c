#include "base/hash.h"

#include "base/error.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>

uint64_t mu_hash_bytes(uint64_t hash, const void *data, size_t length) {
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, MU_MIN(sizeof word, length - at));
        hash = mu_hash_word(hash, word);
    }
    return mu_hash_word(hash, length);
}

muster_status mu_random_bytes(void *data, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t got = getrandom((char *)data + done, length - done, 0);
        if (got < 0 && errno != EINTR)
            return mu_error_errno(MUSTER_ERR_SYSTEM, "getrandom failed");
        done += got > 0 ? (size_t)got : 0;
    }
    return MUSTER_OK;
}

bool mu_secrets_equal(const void *a, const void *b, size_t length) {
    volatile unsigned difference = 0;
    for (size_t at = 0; at < length; at++)
        difference |= ((const unsigned char *)a)[at] ^ ((const unsigned char *)b)[at];
    return difference == 0;
}
