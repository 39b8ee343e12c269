#include "model/step.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GUARD_BYTES = 128 };

size_t draw(uint64_t *generator, size_t limit) {
    return test_random(generator) % limit;
}

/* Lengths around powers of two are where algorithms and chunks change. */
size_t draw_count(sequence *run, muster_dtype dtype, int blocks) {
    size_t size = serial_size(dtype);
    size_t most = run->target->largest_bytes / size / blocks;
    size_t choice = draw(&run->shared, 100);
    if (choice < 8)
        return 0;
    if (choice < 40)
        return 1 + draw(&run->shared, 20);
    if (choice < 70)
        return draw(&run->shared, MU_MIN(most, 5000 / size) + 1);
    if (choice < 98) {
        size_t power = (size_t)16 << draw(&run->shared, 15);
        size_t count = power / size - 1 + draw(&run->shared, 3);
        return MU_MIN(count, most);
    }
    return most - draw(&run->shared, most * 3 / 4 + 1);
}

static void copy_bytes(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

model_target target_completed(const model_target *target) {
    model_target complete = *target;
    if (!complete.allocate) {
        complete.allocate = malloc;
        complete.release = free;
        complete.upload = complete.download = copy_bytes;
    }
    if (!complete.largest_bytes)
        complete.largest_bytes = 4 * MU_MIB;
    complete.any_order |= test_knob("TEST_RANKS_PER_HOST", 0) > 0;
    return complete;
}

void pattern_copy(void *to, const pattern *from, size_t first, size_t count, muster_dtype dtype) {
    size_t size = serial_size(dtype);
    for (size_t done = 0, piece; done < count; done += piece) {
        size_t phase = (first + done) % PERIOD;
        piece = MU_MIN(count - done, PERIOD - phase);
        memcpy((char *)to + done * size, (const char *)from + phase * size, piece * size);
    }
}

void step_describe(step *current, const char *format, ...) {
    size_t length = strlen(current->title);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current->title + length, sizeof current->title - length, format, arguments);
    va_end(arguments);
}

void step_fail(const step *current, const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    FAIL("%s: %s", current->title, message);
}

buffer *step_add_buffer(sequence *run, size_t count, muster_dtype dtype) {
    CHECK(run->current->buffer_count < MOST_BUFFERS);
    buffer *b = &run->current->buffers[run->current->buffer_count++];
    b->offset = GUARD_BYTES + draw(&run->own, 2) * draw(&run->own, 16) * serial_size(dtype);
    b->allocated = b->offset + count * serial_size(dtype) + GUARD_BYTES;
    b->allocation = run->target->allocate(b->allocated);
    b->before = malloc(b->allocated);
    b->after = malloc(b->allocated);
    CHECK(b->allocation && b->before && b->after);
    pattern junk;
    test_fill(&junk, PERIOD, test_random(&run->own));
    pattern_copy(b->before, &junk, 0, b->allocated, MUSTER_U8);
    memcpy(b->after, b->before, b->allocated);
    return b;
}

void step_upload(sequence *run) {
    if (test_knob("TEST_VERBOSE", 0))
        fprintf(stderr, "%s\n", run->current->title);
    for (int i = 0; i < run->current->buffer_count; i++) {
        const buffer *b = &run->current->buffers[i];
        run->target->upload(b->allocation, b->before, b->allocated);
    }
}

muster_call step_call(sequence *run, bool with_handle) {
    step *current = run->current;
    return *MUSTER_CALL(.work = with_handle ? &current->works[current->work_count++] : NULL,
                        .flags = run->target->call_flags);
}

void step_posted(sequence *run, muster_status status) {
    if (status == MUSTER_ERR_UNSUPPORTED && run->current->may_be_refused)
        run->current->refused = true;
    else if (status != MUSTER_OK)
        step_fail(run->current, "%s: %s", muster_status_name(status), muster_last_error());
}

static muster_status await(sequence *run, muster_work *work) {
    if (draw(&run->own, 4) > 0)
        return muster_work_wait(work, MUSTER_FOREVER);
    muster_status status = muster_work_wait(work, 0);
    while (status == MUSTER_PENDING)
        status = muster_work_wait(work, 1);
    return status;
}

static void check_buffer(const sequence *run, const step *done, int index) {
    const buffer *b = &done->buffers[index];
    const char *expected = done->refused ? b->before : b->after;
    char *actual = malloc(b->allocated);
    CHECK(actual);
    run->target->download(actual, b->allocation, b->allocated);
    if (memcmp(actual, expected, b->allocated) != 0) {
        size_t at = 0;
        while (actual[at] == expected[at])
            at++;
        step_fail(done,
                  "in buffer %d, of %zu bytes, byte %td is 0x%02hhx, not 0x%02hhx; it was 0x%02hhx",
                  index, b->allocated - b->offset - GUARD_BYTES, (ptrdiff_t)(at - b->offset),
                  actual[at], expected[at], b->before[at]);
    }
    free(actual);
}

void step_finish(sequence *run, step *posted) {
    for (int i = posted->work_count - 1; i >= 0; i--) {
        muster_status status = posted->refused ? MUSTER_OK : await(run, posted->works[i]);
        if (status != MUSTER_OK)
            step_fail(posted, "%s: %s", muster_status_name(status), muster_last_error());
        if (posted->refused && posted->works[i])
            step_fail(posted, "a refused call gave a handle");
        muster_work_release(posted->works[i]);
    }
    for (int i = 0; i < posted->sender_count; i++) {
        if (posted->senders[i].reported != posted->senders[i].expected)
            step_fail(posted, "the sender was rank %d, not rank %d", posted->senders[i].expected,
                      posted->senders[i].reported);
    }
    for (int i = 0; i < posted->buffer_count; i++)
        check_buffer(run, posted, i);
}

void step_free(const model_target *target, step *finished) {
    for (int i = 0; i < finished->buffer_count; i++) {
        target->release(finished->buffers[i].allocation);
        free(finished->buffers[i].before);
        free(finished->buffers[i].after);
    }
    free(finished);
}
