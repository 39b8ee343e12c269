/* A growable run of bytes. Zero is empty. A failed allocation sets `failed` and turns later appends
 * into nothing, so a writer checks once, at the end. */
#ifndef MU_BASE_BUFFER_H
#define MU_BASE_BUFFER_H

#include <stdbool.h>
#include <stddef.h>

typedef struct mu_buffer {
    char *data;
    size_t length;
    size_t capacity;
    bool failed;
} mu_buffer;

/* Makes room for `extra` bytes after `length`. */
bool mu_buffer_reserve(mu_buffer *buffer, size_t extra);
void mu_buffer_append(mu_buffer *buffer, const void *data, size_t length);
/* Removes the first `length` bytes. */
void mu_buffer_consume(mu_buffer *buffer, size_t length);
void mu_buffer_free(mu_buffer *buffer);

#endif
