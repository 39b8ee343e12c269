/* The commonest blocking calls of muster.Group, on contiguous host buffers, as a built-in function:
 * through ctypes a small call costs many times what the library takes for it.
 *
 * This takes only what is plainly right. It declines all else, errors included, and Python then
 * makes the same call the long way. _quick.py has the interface. */
#include "abi.h"
#include "alarm.h"

#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>

enum { ALL_REDUCE, BROADCAST, SEND, RECV, BARRIER, SEND_PRIVATE, RECV_PRIVATE };
enum { DECLINED };

/* A group's. Its close clears `group`, and then waits for `running`. */
typedef struct state {
    muster_group *_Atomic group;
    muster_alarm *alarm;
    void *unfinished;
    int wait_ms;
    _Atomic int running;
} state;

typedef struct request {
    long kind;
    int number; /* the op, root or peer */
    int tag;
    uint32_t flags;
    int dtype;
    size_t count;
    int buffer_count;
    py_buffer buffers[2]; /* the input first, the output last */
} request;

/* -1 for what is not a plain number in the machine's own order. */
static int dtype_of(const py_buffer *buffer) {
    const char *format = buffer->format;
    if (!format || !format[0] || format[1])
        return -1;
    switch (format[0]) {
    case 'b':
        return MUSTER_I8;
    case 'B':
        return MUSTER_U8;
    case 'h':
        return MUSTER_I16;
    case 'i':
        return MUSTER_I32;
    case 'I':
        return MUSTER_U32;
    case 'l':
    case 'q':
        return buffer->item_size == 8 ? MUSTER_I64 : MUSTER_I32;
    case 'L':
    case 'Q':
        return buffer->item_size == 8 ? MUSTER_U64 : MUSTER_U32;
    case 'e':
        return MUSTER_F16;
    case 'f':
        return MUSTER_F32;
    case 'd':
        return MUSTER_F64;
    case '?':
        return MUSTER_BOOL;
    default:
        return -1;
    }
}

static bool add_buffer(request *call, void *array, bool is_written) {
    py_buffer *buffer = &call->buffers[call->buffer_count];
    int flags = PY_BUFFER_FORMAT | PY_BUFFER_C_CONTIGUOUS | (is_written ? PY_BUFFER_WRITABLE : 0);
    if (!PyObject_CheckBuffer(array) || PyObject_GetBuffer(array, buffer, flags) != 0)
        return false;
    int dtype = dtype_of(buffer);
    if (call->buffer_count++ > 0 || dtype < 0)
        return dtype >= 0 && dtype == call->dtype && buffer->bytes == call->buffers[0].bytes;
    call->dtype = dtype;
    call->count = (size_t)(buffer->bytes / buffer->item_size);
    return true;
}

static void release_buffers(request *call) {
    for (int i = 0; i < call->buffer_count; i++)
        PyBuffer_Release(&call->buffers[i]);
}

static bool read_int(void *object, int least, int *value) {
    long number = PyLong_AsLong(object);
    *value = (int)number;
    return number >= least && number <= INT_MAX && !(number == -1 && PyErr_Occurred());
}

static bool read_request(request *call, void *const *arguments, int rank) {
    void *array = arguments[1], *out = arguments[2];
    call->kind = PyLong_AsLong(arguments[0]);
    int least = call->kind == RECV_PRIVATE ? MUSTER_ANY_RANK : 0;
    if (call->kind >= SEND_PRIVATE) {
        call->flags = MUSTER_PRIVATE_TAG | (call->kind == RECV_PRIVATE ? MUSTER_ACCEPT_FEWER : 0);
        call->kind = call->kind == RECV_PRIVATE ? RECV : SEND;
    }
    if (!read_int(arguments[3], least, &call->number) || !read_int(arguments[4], 0, &call->tag))
        return false;
    if (call->kind == ALL_REDUCE)
        return (array == out || add_buffer(call, array, false)) && add_buffer(call, out, true);
    bool is_written = call->kind == RECV || (call->kind == BROADCAST && call->number != rank);
    return call->kind == BARRIER || add_buffer(call, array, is_written);
}

static muster_status post(muster_group *group, const request *call, muster_work **work) {
    const muster_call *how =
        MUSTER_CALL(.work = work, .tag = call->tag, .flags = call->flags | MUSTER_HOST_BUFFERS);
    if (call->kind == BARRIER)
        return muster_barrier(group, how);
    const py_buffer *in = &call->buffers[0], *out = &call->buffers[call->buffer_count - 1];
    size_t count = call->count;
    muster_dtype dtype = (muster_dtype)call->dtype;
    if (call->kind == SEND)
        return muster_send(group, in->data, count, dtype, call->number, how);
    if (call->kind == RECV)
        return muster_recv(group, out->data, count, dtype, call->number, how);
    if (call->kind == BROADCAST)
        return muster_broadcast(group, in->data, count, dtype, call->number, how);
    return muster_all_reduce(group, in->data, out->data, count, dtype, (muster_op)call->number,
                             how);
}

static void free_kept(void *capsule) {
    request *call = PyCapsule_GetPointer(capsule, NULL);
    release_buffers(call);
    free(call);
}

/* Ctrl-C may strike as soon as Python runs again, so the buffers are put in safe keeping here. If
 * memory is too short for that, they are never released. */
static void *hand_over(state *self, const request *call, muster_work *work) {
    request *kept = malloc(sizeof *kept);
    if (!kept)
        return PyErr_NoMemory();
    *kept = *call;
    void *key = PyLong_FromVoidPtr(work);
    void *capsule = key ? PyCapsule_New(kept, NULL, free_kept) : NULL;
    if (!capsule)
        free(kept);
    if (!capsule || PyDict_SetItem(self->unfinished, key, capsule) != 0) {
        Py_DecRef(key);
        return NULL;
    }
    Py_DecRef(capsule);
    return key;
}

static void *run_request(state *self, muster_group *group, request *call) {
    muster_work *work = NULL;
    muster_alarm_note_post(self->alarm, false, false);
    void *thread = PyEval_SaveThread();
    bool is_done =
        post(group, call, &work) == MUSTER_OK && muster_work_wait(work, self->wait_ms) == MUSTER_OK;
    if (is_done)
        muster_work_release(work);
    PyEval_RestoreThread(thread);
    if (work && !is_done)
        return hand_over(self, call, work);
    release_buffers(call);
    return PyLong_FromLong(is_done ? ~(long)call->count : DECLINED);
}

static void *decline(request *call) {
    PyErr_Clear();
    release_buffers(call);
    return PyLong_FromLong(DECLINED);
}

static void *run(void *capsule, void *const *arguments, ssize_t count) {
    state *self = PyCapsule_GetPointer(capsule, NULL);
    request call = {0};
    self->running++;
    muster_group *group = self->group;
    bool is_plain = count == 5 && group && read_request(&call, arguments, muster_group_rank(group));
    /* Reading the arguments may have run Python code, and that may have closed the group. */
    void *result = is_plain && self->group ? run_request(self, group, &call) : decline(&call);
    self->running--;
    return result;
}

static void drop_owner(void *capsule) {
    Py_DecRef(PyCapsule_GetContext(capsule));
}

/* The function keeps `owner`, which keeps `self`. */
__attribute__((visibility("default"))) void *muster_quick_bind(state *self, void *owner);

void *muster_quick_bind(state *self, void *owner) {
    static py_method method = {"run", run, PY_METHOD_FASTCALL, NULL};
    void *capsule = PyCapsule_New(self, NULL, drop_owner);
    if (!capsule)
        return NULL;
    Py_IncRef(owner);
    PyCapsule_SetContext(capsule, owner);
    void *function = PyCFunction_NewEx(&method, capsule, NULL);
    Py_DecRef(capsule);
    return function;
}
