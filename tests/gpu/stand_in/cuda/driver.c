/* The controls, devices and contexts. */
#include "stand_in/cuda/device.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_DEVICES = STAND_IN_MOST_DEVICES, STACK_DEPTH = 8 };
enum { ATTRIBUTE_SM_COUNT = 16, ATTRIBUTE_MULTICAST = 132 };

struct mu_context {
    int device;
};

stand_in_controls stand_in;
static mu_context contexts[MOST_DEVICES];
static _Thread_local mu_context *stack[STACK_DEPTH];
static _Thread_local int depth;

bool stand_in_fails(const char *call) {
    bool (*fails)(const char *) = stand_in.fails;
    return fails && fails(call);
}

void stand_in_die(const char *misuse) {
    fprintf(stderr, "stand-in: %s\n", misuse);
    abort();
}

int stand_in_setting(const char *variable, int fallback) {
    const char *value = getenv(variable);
    return value ? (int)strtol(value, NULL, 10) : fallback;
}

void *stand_in_alloc(size_t bytes) {
    void *data = calloc(1, MU_MAX(bytes, 1));
    if (!data)
        stand_in_die("out of memory");
    return data;
}

int stand_in_device(void) {
    return stack[depth] ? (int)(stack[depth] - contexts) : -1;
}

static int device_count(void) {
    return MU_MIN(stand_in_setting("STAND_IN_DEVICES", MOST_DEVICES), MOST_DEVICES);
}

static void open_node(void) {
    static stand_in_node alone;
    const char *path = getenv("STAND_IN_NODE");
    stand_in.node = &alone;
    if (!path)
        return;
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, sizeof alone) != 0)
        stand_in_die("STAND_IN_NODE cannot be opened");
    stand_in.node = mmap(NULL, sizeof alone, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (stand_in.node == MAP_FAILED)
        stand_in_die("STAND_IN_NODE cannot be mapped");
    close(fd);
}

stand_in_node *stand_in_get_node(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_node);
    return stand_in.node;
}

#define ANSWER(place, value) \
    (stand_in_fails(__func__) ? UNKNOWN : ((place) = (value), MU_CUDA_SUCCESS))

int cuInit(unsigned flags) {
    (void)flags;
    if (stand_in_fails(__func__))
        return UNKNOWN;
    stand_in_get_node();
    return device_count() > 0 ? MU_CUDA_SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    return ANSWER(*version, 12040);
}

int cuGetErrorName(int result, const char **name) {
    *name = result == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN";
    return MU_CUDA_SUCCESS;
}

int cuGetErrorString(int result, const char **text) {
    return cuGetErrorName(result, text);
}

int cuDeviceGetCount(int *count) {
    return ANSWER(*count, device_count());
}

int cuDeviceGet(int *device, int ordinal) {
    return ordinal < 0 || ordinal >= device_count() ? INVALID_DEVICE : ANSWER(*device, ordinal);
}

int cuDeviceGetName(char *name, int capacity, int device) {
    snprintf(name, capacity, "Stand-in GPU %d", device);
    return RELEASED();
}

int cuDeviceGetUuid_v2(void *uuid, int device) {
    memset(uuid, device, MU_UUID_SIZE);
    return RELEASED();
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    (void)device;
    if (attribute == ATTRIBUTE_SM_COUNT)
        return ANSWER(*value, STAND_IN_SMS);
    if (attribute == ATTRIBUTE_MULTICAST)
        return ANSWER(*value, 1);
    return attribute == MU_CUDA_COMPUTE_CAPABILITY_MAJOR ? ANSWER(*value, 9)
                                                         : MU_CUDA_INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(mu_context **context, int device) {
    int result = ANSWER(*context, &contexts[device]);
    stand_in.live_objects += result == MU_CUDA_SUCCESS;
    return result;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    (void)device;
    stand_in.live_objects--;
    return RELEASED();
}

int cuCtxGetCurrent(mu_context **context) {
    return ANSWER(*context, stack[depth]);
}

int cuCtxSetCurrent(mu_context *context) {
    return ANSWER(stack[depth], context);
}

int cuCtxPushCurrent_v2(mu_context *context) {
    if (depth + 1 == STACK_DEPTH)
        stand_in_die("contexts are pushed and not popped");
    return ANSWER(stack[++depth], context);
}

int cuCtxPopCurrent_v2(mu_context **context) {
    if (depth == 0)
        stand_in_die("a context was popped that was not pushed");
    *context = stack[depth--];
    return RELEASED();
}

int cuCtxSynchronize(void) {
    BEGIN_CALL();
    device_await(NULL, false);
    return device_unlock(MU_CUDA_SUCCESS);
}

static size_t stack_limit = 1024;

int cuCtxGetLimit(size_t *value, int limit) {
    BEGIN_CALL();
    *value = stack_limit;
    return device_unlock(limit == MU_CUDA_LIMIT_STACK_SIZE ? 0 : MU_CUDA_INVALID_VALUE);
}

int cuCtxSetLimit(int limit, size_t value) {
    if (limit != MU_CUDA_LIMIT_STACK_SIZE)
        return MU_CUDA_INVALID_VALUE;
    BEGIN_CALL();
    device_await(NULL, false);
    stack_limit = value;
    return device_unlock(MU_CUDA_SUCCESS);
}

void stand_in_need_stack(size_t bytes) {
    device_lock();
    if (bytes > stack_limit)
        device_await(NULL, false);
    stack_limit = MU_MAX(stack_limit, bytes);
    device_unlock(0);
}

mu_context *stand_in_context(void) {
    return stack[depth];
}

void stand_in_adopt_context(mu_context *context) {
    stack[depth] = context;
}
