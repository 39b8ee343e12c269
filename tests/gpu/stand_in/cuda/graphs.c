/* Capture and replay. A graph keeps each stream's commands as a branch, and a replay runs the
 * branches on streams of their own. An executable is another reference to its graph. */
#include "stand_in/cuda/device.h"

#include <stdlib.h>

enum { CAPTURE_INVALID = 2 };
enum { MODE_GLOBAL, MODE_THREAD_LOCAL };

struct mu_user_object {
    mu_list link;
    void (*release)(void *);
    void *arg;
};

struct mu_cuda_graph {
    mu_list link; /* among captures in progress */
    uint64_t id;
    int references;
    int mode;
    const void *thread; /* that began the capture */
    bool invalid;
    mu_stream *branches[MOST_BRANCHES];
    int branch_count;
    int point_count;
    mu_list commands;
    mu_list owned;
};

static mu_list captures = {&captures, &captures};
static uint64_t captures_begun;
static _Thread_local int thread_mode;

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return RELEASED();
}

int capture_check_safe(void) {
    int result = MU_CUDA_SUCCESS;
    MU_LIST_EACH(node, &captures) {
        mu_cuda_graph *graph = MU_CONTAINER(node, mu_cuda_graph, link);
        bool binds = graph->mode == MODE_GLOBAL ||
                     (graph->mode == MODE_THREAD_LOCAL && graph->thread == &thread_mode);
        if (binds && thread_mode != MU_CUDA_CAPTURE_MODE_RELAXED) {
            graph->invalid = true;
            result = CAPTURE_UNSUPPORTED;
        }
    }
    return result;
}

uint64_t capture_id(const mu_stream *stream) {
    return stream->graph->id;
}

static void add_branch(mu_cuda_graph *graph, mu_stream *stream) {
    if (graph->branch_count == MOST_BRANCHES)
        stand_in_die("a capture has too many streams");
    stream->graph = graph;
    stream->branch = graph->branch_count++;
    stream->past = (history){0};
    graph->branches[stream->branch] = stream;
}

void capture_add(mu_stream *stream, command *next) {
    next->branch = stream->branch;
    stream->past.work[stream->branch] += next->kind != SIGNAL && next->kind != AWAIT;
    mu_list_append(&stream->graph->commands, &next->link);
}

void capture_record(mu_event *event, mu_stream *stream) {
    event->capture_id = stream->graph->id;
    event->point_index = stream->graph->point_count++;
    event->past = stream->past;
    device_queue(stream, (command){.kind = SIGNAL, .point_index = event->point_index});
}

int capture_wait(mu_stream *stream, const mu_event *event) {
    MU_LIST_EACH(node, &captures) {
        mu_cuda_graph *graph = MU_CONTAINER(node, mu_cuda_graph, link);
        if (graph->id == event->capture_id && !stream->graph)
            add_branch(graph, stream);
    }
    if (!stream->graph || stream->graph->id != event->capture_id)
        return CAPTURE_ISOLATION;
    for (int branch = 0; branch < MOST_BRANCHES; branch++)
        stream->past.work[branch] = MU_MAX(stream->past.work[branch], event->past.work[branch]);
    device_queue(stream, (command){.kind = AWAIT, .point_index = event->point_index});
    return MU_CUDA_SUCCESS;
}

int cuStreamBeginCapture_v2(mu_stream *stream, int mode) {
    BEGIN_CALL();
    mu_cuda_graph *graph = stand_in_alloc(sizeof *graph);
    graph->id = ++captures_begun;
    graph->references = 1;
    graph->mode = mode;
    graph->thread = &thread_mode;
    mu_list_init(&graph->commands);
    mu_list_init(&graph->owned);
    mu_list_append(&captures, &graph->link);
    add_branch(graph, stream);
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuStreamEndCapture(mu_stream *stream, mu_cuda_graph **graph) {
    BEGIN_CALL();
    mu_cuda_graph *captured = stream->graph;
    int result = captured->invalid ? CAPTURE_INVALIDATED : MU_CUDA_SUCCESS;
    for (int branch = 0; branch < captured->branch_count; branch++) {
        if (stream->past.work[branch] < captured->branches[branch]->past.work[branch])
            result = CAPTURE_UNJOINED;
        captured->branches[branch]->graph = NULL;
    }
    mu_list_remove(&captured->link);
    *graph = result == MU_CUDA_SUCCESS ? captured : NULL;
    if (!*graph)
        graph_drop(captured);
    return device_unlock(result);
}

int cuStreamGetCaptureInfo_v2(mu_stream *stream, int *status, uint64_t *id, mu_cuda_graph **graph,
                              void *nodes, size_t *node_count) {
    (void)nodes, (void)node_count;
    BEGIN_CALL();
    mu_cuda_graph *captured = device_resolve(stream)->graph;
    *status = MU_CUDA_CAPTURE_NONE;
    if (captured) {
        *status = captured->invalid ? CAPTURE_INVALID : MU_CUDA_CAPTURE_ACTIVE;
        *id = captured->id;
        *graph = captured;
    }
    return device_unlock(MU_CUDA_SUCCESS);
}

void graph_own(mu_cuda_graph *graph, void (*release)(void *), void *arg) {
    mu_user_object *object = stand_in_alloc(sizeof *object);
    *object = (mu_user_object){.release = release, .arg = arg};
    mu_list_append(&graph->owned, &object->link);
}

static void release_object(mu_user_object *object) {
    object->release(object->arg);
    free(object);
}

void graph_drop(mu_cuda_graph *graph) {
    if (--graph->references > 0)
        return;
    MU_LIST_EACH(node, &graph->commands)
        free(MU_CONTAINER(node, command, link));
    MU_LIST_EACH(node, &graph->owned)
        release_object(MU_CONTAINER(node, mu_user_object, link));
    free(graph);
}

int cuUserObjectCreate(mu_user_object **object, void *arg, void (*destroy)(void *),
                       unsigned references, unsigned flags) {
    if (references != 1 || flags != MU_CUDA_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        return MU_CUDA_INVALID_VALUE;
    BEGIN_CALL();
    *object = stand_in_alloc(sizeof **object);
    **object = (mu_user_object){.release = destroy, .arg = arg};
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuUserObjectRelease(mu_user_object *object, unsigned references) {
    (void)references;
    release_object(object);
    return RELEASED();
}

int cuGraphRetainUserObject(mu_cuda_graph *graph, mu_user_object *object, unsigned references,
                            unsigned flags) {
    if (references != 1 || flags != MU_CUDA_USER_OBJECT_MOVE)
        return MU_CUDA_INVALID_VALUE;
    BEGIN_CALL();
    mu_list_append(&graph->owned, &object->link);
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuGraphInstantiateWithFlags(mu_cuda_exec **exec, mu_cuda_graph *graph, uint64_t flags) {
    (void)flags;
    BEGIN_CALL();
    graph->references++;
    *exec = (mu_cuda_exec *)graph;
    return device_unlock(MU_CUDA_SUCCESS);
}

static void replay(mu_cuda_graph *graph, mu_stream *const *streams) {
    marker **points = stand_in_alloc(graph->point_count * sizeof(marker *));
    MU_LIST_EACH(node, &graph->commands) {
        command next = *MU_CONTAINER(node, command, link);
        if (next.kind == SIGNAL)
            points[next.point_index] = stand_in_alloc(sizeof(marker));
        if (next.kind == SIGNAL || next.kind == AWAIT)
            next.point = marker_hold(points[next.point_index]);
        device_queue(streams[next.branch], next);
    }
    free(points);
}

int cuGraphLaunch(mu_cuda_exec *exec, mu_stream *stream) {
    mu_cuda_graph *graph = (mu_cuda_graph *)exec;
    mu_stream *streams[MOST_BRANCHES] = {stream};
    BEGIN_CALL();
    for (int branch = 1; branch < graph->branch_count; branch++) {
        streams[branch] = device_add_stream(false);
        streams[branch]->destroyed = true;
    }
    replay(graph, streams);
    graph->references++;
    device_queue(stream, (command){.kind = DROP_GRAPH, .to = graph});
    return device_unlock(MU_CUDA_SUCCESS);
}

int cuGraphDestroy(mu_cuda_graph *graph) {
    device_lock();
    graph_drop(graph);
    return device_unlock(RELEASED());
}

int cuGraphExecDestroy(mu_cuda_exec *exec) {
    return cuGraphDestroy((mu_cuda_graph *)exec);
}
