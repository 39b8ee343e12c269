/* Streams and events. */
#include "stand_in/cuda/device.h"

#include <stdlib.h>

static void count_streams(int change) {
    static int count;
    static int capacity = 32;
    count += change;
    if (count > capacity) {
        capacity *= 2;
        device_await(NULL, false);
    }
}

void stand_in_count_streams(int change) {
    device_lock();
    count_streams(change);
    device_unlock(0);
}

int cuStreamCreateWithPriority(mu_stream **stream, unsigned flags, int priority) {
    BEGIN_CALL();
    count_streams(1);
    *stream = device_add_stream(!(flags & MU_CUDA_STREAM_NON_BLOCKING));
    (*stream)->device = stand_in_device();
    stand_in.live_objects++;
    stand_in.stream_priority = priority;
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuStreamCreate(mu_stream **stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

int cuStreamDestroy_v2(mu_stream *stream) {
    device_lock();
    if (stream->graph)
        stand_in_die("a stream was destroyed during its capture");
    count_streams(-1);
    device_remove_stream(stream);
    stand_in.live_objects--;
    return device_unlock(RELEASED());
}

int cuStreamSynchronize(mu_stream *stream) {
    BEGIN_CALL();
    int result = capture_check_safe();
    if (result == MU_CUDA_SUCCESS)
        device_await(device_resolve(stream), false);
    return device_unlock(result);
}

int cuStreamQuery(mu_stream *stream) {
    BEGIN_CALL();
    bool idle = mu_list_empty(&device_resolve(stream)->commands);
    return device_unlock(idle ? MU_CUDA_SUCCESS : MU_CUDA_NOT_READY);
}

int cuStreamWriteValue32_v2(mu_stream *stream, void *word, uint32_t value, unsigned flags) {
    (void)flags;
    BEGIN_CALL();
    device_queue(stream, (command){.kind = WRITE_WORD, .to = word, .size = value});
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuStreamWaitValue32_v2(mu_stream *stream, void *word, uint32_t value, unsigned flags) {
    (void)flags;
    BEGIN_CALL();
    device_queue(stream, (command){.kind = AWAIT_WORD, .to = word, .size = value});
    return device_unlock(MU_CUDA_SUCCESS);
}

mu_event *stand_in_make_event(void) {
    mu_event *event = stand_in_alloc(sizeof *event);
    event->device = stand_in_device();
    stand_in.live_objects++;
    return event;
}

int cuEventCreate(mu_event **event, unsigned flags) {
    (void)flags;
    BEGIN_CALL();
    *event = stand_in_make_event();
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuEventDestroy_v2(mu_event *event) {
    device_lock();
    marker_drop(event->point);
    free(event);
    stand_in.live_objects--;
    return device_unlock(RELEASED());
}

static void record(mu_event *event, mu_stream *stream) {
    if (stream->graph) {
        capture_record(event, stream);
        return;
    }
    marker_drop(event->point);
    event->point = marker_hold(stand_in_alloc(sizeof *event->point));
    event->capture_id = 0;
    device_queue(stream, (command){.kind = SIGNAL, .point = marker_hold(event->point)});
}

static void await_point(mu_stream *stream, const mu_event *event) {
    if (event->point)
        device_queue(stream, (command){.kind = AWAIT, .point = marker_hold(event->point)});
}

int cuEventRecord(mu_event *event, mu_stream *stream) {
    BEGIN_CALL();
    stream = device_resolve(stream);
    if (!stream_is_on(stream, event->device))
        return device_unlock(INVALID_HANDLE);
    record(event, stream);
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuStreamWaitEvent(mu_stream *stream, mu_event *event, unsigned flags) {
    (void)flags;
    BEGIN_CALL();
    stream = device_resolve(stream);
    if (event->capture_id || stream->graph)
        return device_unlock(capture_wait(stream, event));
    await_point(stream, event);
    return device_unlock(MU_CUDA_SUCCESS);
}

static int query(const mu_event *event) {
    int result = event->capture_id ? CAPTURED_EVENT : capture_check_safe();
    if (result == MU_CUDA_SUCCESS && event->point && !event->point->reached)
        return MU_CUDA_NOT_READY;
    return result;
}

int cuEventQuery(mu_event *event) {
    BEGIN_CALL();
    return device_unlock(query(event));
}

int cuEventSynchronize(mu_event *event) {
    BEGIN_CALL();
    while (query(event) == MU_CUDA_NOT_READY)
        device_wait();
    return device_unlock(query(event));
}

void stand_in_check_stream(mu_stream *stream, int device) {
    device_lock();
    if (!stream_is_on(device_resolve(stream), device))
        stand_in_die("a kernel is for one device, and its stream is on another");
    device_unlock(0);
}

int stand_in_launch(mu_stream *stream, mu_event *order, bool (*step)(void *),
                    void (*release)(void *), void *arg) {
    return stand_in_launch_blocks(stream, 1, order, step, release, arg);
}

int stand_in_launch_blocks(mu_stream *stream, int blocks, mu_event *order, bool (*step)(void *),
                           void (*release)(void *), void *arg) {
    device_lock();
    stream = device_resolve(stream);
    if (order && !stream->graph)
        await_point(stream, order);
    else if (order && order->capture_id == capture_id(stream))
        capture_wait(stream, order);
    if (stream->graph)
        graph_own(stream->graph, release, arg);
    int device = stream->device == ANY_DEVICE ? MU_MAX(stand_in_device(), 0) : stream->device;
    device_queue(stream, (command){.kind = KERNEL,
                                   .step = step,
                                   .release = stream->graph ? NULL : release,
                                   .to = arg,
                                   .device = device,
                                   .blocks = blocks});
    if (order)
        record(order, stream);
    stand_in.kernels++;
    return device_unlock(MU_CUDA_SUCCESS);
}
