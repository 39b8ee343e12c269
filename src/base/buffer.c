#include "base/buffer.h"

#include "base/compiler.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SMALLEST_CAPACITY = 128 };

bool mu_buffer_reserve(mu_buffer *buffer, size_t extra) {
    if (buffer->failed || extra <= buffer->capacity - buffer->length)
        return !buffer->failed;
    size_t capacity = MU_MAX(buffer->length + extra, 2 * buffer->capacity);
    capacity = MU_MAX(capacity, SMALLEST_CAPACITY);
    char *data = extra < SIZE_MAX / 2 ? realloc(buffer->data, capacity) : NULL;
    if (!data) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void mu_buffer_append(mu_buffer *buffer, const void *data, size_t length) {
    if (length == 0 || !mu_buffer_reserve(buffer, length))
        return;
    memcpy(buffer->data + buffer->length, data, length);
    buffer->length += length;
}

void mu_buffer_consume(mu_buffer *buffer, size_t length) {
    buffer->length -= length;
    if (length > 0 && buffer->length > 0)
        memmove(buffer->data, buffer->data + length, buffer->length);
}

void mu_buffer_free(mu_buffer *buffer) {
    free(buffer->data);
    *buffer = (mu_buffer){0};
}
