// What the device calls of the stand-in driver, whose own headers are not C++.
#pragma once

#include <c10/util/Exception.h>

#include <functional>

extern "C" {

struct mu_context;
struct mu_cuda_graph;
struct mu_event;
struct mu_stream;

int cuDevicePrimaryCtxRetain(mu_context **context, int device);
int cuCtxSynchronize();
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuMemAlloc_v2(void **data, size_t bytes);
int cuMemFree_v2(void *data);
int cuStreamCreate(mu_stream **stream, unsigned flags);
int cuStreamQuery(mu_stream *stream);
int cuStreamSynchronize(mu_stream *stream);
int cuStreamWaitEvent(mu_stream *stream, mu_event *event, unsigned flags);
int cuStreamBeginCapture_v2(mu_stream *stream, int mode);
int cuStreamEndCapture(mu_stream *stream, mu_cuda_graph **graph);
int cuStreamGetCaptureInfo_v2(mu_stream *stream, int *status, uint64_t *id, mu_cuda_graph **graph,
                              void *nodes, size_t *node_count);
int cuEventCreate(mu_event **event, unsigned flags);
int cuEventDestroy_v2(mu_event *event);
int cuEventRecord(mu_event *event, mu_stream *stream);
int cuEventQuery(mu_event *event);
int cuEventSynchronize(mu_event *event);
int cuGraphLaunch(mu_cuda_graph *graph, mu_stream *stream);
int cuGraphDestroy(mu_cuda_graph *graph);

mu_context *stand_in_context();
void stand_in_adopt_context(mu_context *context);
int stand_in_launch(mu_stream *stream, mu_event *order, bool (*step)(void *),
                    void (*release)(void *), void *arg);
}

// Makes the call in the device's context, and throws if it fails. False if it says "not ready".
#define DRIVER(call) (stand_in::enter_context(), stand_in::check(#call, call))

namespace stand_in {

enum { NOT_READY = 600, STREAM_NON_BLOCKING = 1, CAPTURE_MODE_RELAXED = 2 };

void enter_context();

inline bool check(const char *call, int result) {
    TORCH_CHECK(result == 0 || result == NOT_READY, call, " returned ", result);
    return result == 0;
}

// The device's thread calls `step` until it returns true; in a graph, at each replay.
void launch(mu_stream *stream, std::function<bool()> step);
bool is_capturing(mu_stream *stream);

} // namespace stand_in
