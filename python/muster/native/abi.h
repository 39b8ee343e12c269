/* What this library uses of Python's stable ABI. It is declared here so that one build serves every
 * version, and needs the headers of none. Objects are `void *`. */
#ifndef MUSTER_PYTHON_ABI_H
#define MUSTER_PYTHON_ABI_H

#include <sys/types.h>

enum { PY_BUFFER_WRITABLE = 0x1, PY_BUFFER_FORMAT = 0x4, PY_BUFFER_C_CONTIGUOUS = 0x38 };
enum { PY_METHOD_FASTCALL = 0x80 };

typedef struct py_buffer {
    void *data;
    void *exporter;
    ssize_t bytes;
    ssize_t item_size;
    int is_read_only;
    int dimensions;
    const char *format;
    void *rest[4];
} py_buffer;

typedef struct py_method {
    const char *name;
    void *(*function)(void *self, void *const *arguments, ssize_t count);
    int flags;
    const char *documentation;
} py_method;

void Py_IncRef(void *object);
void Py_DecRef(void *object);
void *PyErr_Occurred(void);
void PyErr_Clear(void);
void *PyErr_NoMemory(void);

int Py_AddPendingCall(int (*function)(void *), void *arg);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread);
int PyThreadState_SetAsyncExc(unsigned long thread, void *exception_class);

void *PyObject_CallFunction(void *function, const char *format, ...);
int PyObject_IsTrue(void *object);
int PyObject_CheckBuffer(void *object);
int PyObject_GetBuffer(void *object, py_buffer *buffer, int flags);
void PyBuffer_Release(py_buffer *buffer);

long PyLong_AsLong(void *object);
void *PyLong_FromLong(long value);
void *PyLong_FromVoidPtr(void *address);
int PyDict_SetItem(void *dictionary, void *key, void *value);
void *PyCFunction_NewEx(py_method *method, void *self, void *module);
void *PyCapsule_New(void *pointer, const char *name, void (*destroy)(void *capsule));
void *PyCapsule_GetPointer(void *capsule, const char *name);
void *PyCapsule_GetContext(void *capsule);
int PyCapsule_SetContext(void *capsule, void *context);

#endif
